import pytest
from cuda.bindings import driver as cu

from tests.doubles import simulator


@pytest.fixture
def raw(request):
    """The simulator with GPU 0's context current, for tests that call the driver themselves and tidy nothing."""
    if request.config.getoption("--real-gpu"):
        pytest.skip("needs the simulated driver")
    sim = simulator()
    sim.reset()
    cu.cuInit(0)
    cu.cuCtxPushCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
    yield sim
    sim.drain()
    violations = sim.take_violations()
    sim.reset()
    cu.cuCtxPopCurrent()
    assert not violations
