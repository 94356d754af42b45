"""Test doubles: a simulated CUDA driver (`cuda/`) and a stand-in TensorRT (`tensorrt/`).

Tests get them from the fixtures in `plugin.py`. Another process gets them from `install()`, or by being started
with `python -m tests.doubles`.
"""

from tests.doubles.cuda import strided_kernel  # noqa: F401  (registers the kernel that engine_io ships)
from tests.doubles.cuda.kernels import Launch, register_kernel
from tests.doubles.cuda.shim import simulator

__all__ = ["Launch", "install", "register_kernel", "simulator"]


def install(no_device=False, tensorrt="11"):
    """Put the simulated driver and a flavour of the stand-in under this process for good; return the simulator."""
    sim = simulator()
    sim.no_device = no_device
    if tensorrt:
        from tests.doubles.tensorrt.flavours import StandIn
        from tests.doubles.tensorrt.simulated_gpu import SimulatedGpu

        StandIn(SimulatedGpu(sim)).use(*tensorrt.split(","))
    return sim
