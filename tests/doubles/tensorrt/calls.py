"""How a stand-in method is counted, made to fail, and made to report a failure as the real one does."""

import functools
import sys

from tests.doubles.cuda.status import Misuse, Refusal

RAISES = object()
CANNOT_FAIL = object()


class Rejection(Exception):
    """What TensorRT logs as an error before it reports failure."""


def api(failure=CANNOT_FAIL, name=None):
    """Mark a method of the API. On failure it logs, and returns `failure` or, for RAISES, raises RuntimeError."""

    def decorate(method):
        label = name or method.__name__

        @functools.wraps(method)
        def call(self, *args, **kwargs):
            gpu = self._trt.gpu
            try:
                if failure is CANNOT_FAIL:
                    gpu.count(label)
                elif status := gpu.intercept(label):
                    raise Refusal(status)
                return method(self, *args, **kwargs)
            except Refusal as refusal:
                reason = f"Error Code 1: Cuda Runtime (cudaError {refusal.status})"
            except (Rejection, Misuse) as error:
                reason = f"Error Code 3: API Usage Error ({error})"
                if isinstance(error, Misuse):
                    gpu.violate(f"{label}: {error}")
            self._trt.log("ERROR", f"{type(self).__name__}::{label}: {reason}")
            if failure is RAISES or failure is CANNOT_FAIL:
                del self  # a traceback from the real bindings would not hold it
                raise RuntimeError(f"Error in {label}")
            return failure

        return call

    return decorate


def require_context(gpu, device):
    if gpu.current_device() != device:
        raise Misuse(f"the context of GPU {device}, which loaded the engine, is not current on this thread")


def release(gpu, device, addresses, what):
    """Free an object's own device memory as it is destroyed."""
    if sys.is_finalizing():
        return
    if gpu.current_device() != device and not gpu.broken:
        gpu.violate(f"{what} was destroyed while the context of GPU {device} was not current")
    for address in addresses:
        try:
            gpu.free(address)
        except Refusal:
            gpu.violate(f"{what} was destroyed during a capture")
