"""ONNX Runtime, imported on first use."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

from engine_io.errors import MissingPackageError


@cache
def onnxruntime() -> Any:
    """The `onnxruntime` module, with its telemetry off unless the user has said otherwise."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    try:
        import onnxruntime
    except ImportError as error:
        raise MissingPackageError(f"onnxruntime did not import ({error}); pip install onnxruntime") from None
    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":  # in case the program imported it first
        onnxruntime.disable_telemetry_events()
    return onnxruntime
