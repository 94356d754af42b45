"""Running the command line in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

import pytest

from engine_io.cli.main import main


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        """Standard output as strict JSON, which has no NaN or Infinity."""
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def invoke(*args):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    return Result(stop.value.code or 0, out.getvalue(), err.getvalue())
