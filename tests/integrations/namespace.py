"""Outside servers run where there is no network but loopback. Their clients must be there too, and so their tests."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from tests.serve.client import Client, until

ROOT = Path(__file__).parents[2]
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_isolated(*command, settings=None, variables=None):
    """Run `command` in a new network namespace, and return its output. `setting` reads `settings` there."""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"} | (variables or {})
    environment |= {"ENGINE_IO_SOURCE": str(ROOT), "ENGINE_IO_SETTINGS": json.dumps(settings, default=str)}
    with TemporaryFile("w+") as output:
        streams = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        with subprocess.Popen(
            [*LOOPBACK_ONLY, *map(str, command)], cwd=ROOT, env=environment, start_new_session=True, **streams
        ) as process:
            try:
                process.wait(900)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # whatever it started and left
        output.seek(0)
        text = output.read()
    assert process.returncode == 0, text[-20_000:]
    return text


def check_inside(module, python=sys.executable, variables=None, **settings):
    """Run the tests of a module of tests/integrations/inside in a new namespace, with that `python`."""
    pytest = [python, "-m", "pytest", "--noconftest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    run_isolated(*pytest, f"tests/integrations/inside/{module}.py", settings=settings, variables=variables)


def setting(name):
    return json.loads(os.environ["ENGINE_IO_SETTINGS"])[name]


@contextmanager
def triton_server(home, python, repository):
    """The real Triton, on ports 8000 and 8001, with the packages of `python` in its Python backend."""
    environment = os.environ | {
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib",
    }
    command = [f"{home}/bin/tritonserver", "--model-repository", repository, "--backend-directory", f"{home}/backends"]
    command += ["--http-address", "127.0.0.1", "--grpc-address", "127.0.0.1", "--allow-metrics", "false"]
    command += ["--log-info", "false"]

    def ready():
        assert process.poll() is None, "Triton did not start"
        with suppress(ConnectionError):
            return Client(8000).get("/v2/health/ready").status == 200

    with subprocess.Popen(command, env=environment) as process:
        try:
            until(ready, 300)
            yield process
        finally:
            process.terminate()
