"""What the binder asks of a runtime. A backend describes its tensors and executes: it does not check or convert.

The binder calls a GPU backend with the device's context current, and closes things in order: it waits for the stream,
then closes graphs, calls, sessions and the backend.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from engine_io.memory.address import Array
from engine_io.memory.stream import Stream
from engine_io.tensor.tensor import Tensor
from engine_io.types.sizes import Shape
from engine_io.types.spec import TensorSpec


class Backend(Protocol):
    """A loaded model."""

    name: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    details: dict[str, object]
    """Plain facts for people: versions, profiles, device memory."""
    repeatable: bool
    """Whether a failed run can be tried again unnoticed. A model that draws random numbers cannot."""

    @property
    def device(self) -> int | None:
        """The GPU that it computes on, or `None` for the host."""

    @property
    def run_arrays(self) -> Callable[[Sequence[str], dict[str, Array]], list[Array]] | None:
        """The runtime's own way, if it has one, from arrays of NumPy's types to new arrays for the named outputs."""

    def updates_in_place(self, input: str, output: str) -> bool:
        """Whether `output` comes out right when it is given the memory of `input`."""

    def open(self, stream: Stream | None) -> Session:
        """A session whose work all goes on `stream`."""

    def close(self) -> None: ...


class Session(Protocol):
    """What runs take turns with, such as an execution context and scratch memory. One thread uses it at a time."""

    def prepare(
        self, profile: int, shapes: Mapping[str, Shape], values: Mapping[str, Array], wanted: Sequence[str]
    ) -> Call:
        """A call for inputs of these logical `shapes`. `values` has the inputs that a GPU backend reads on the host,
        which are never bound: the call keeps its own copy of them."""

    def close(self) -> None: ...


class Call(Protocol):
    """A run at fixed shapes. Its addresses stay bound, whatever the session's other calls do between its runs."""

    shapes: dict[str, Shape | None]
    """Each output that the run produces, wanted or not, with its logical shape if the backend computes that."""

    def bind_input(self, name: str, ptr: int) -> None: ...

    def bind_output(self, name: str, ptr: int, shape: Shape) -> None:
        """The backend allocates each output that is never bound. A wrong `shape` must make `execute` raise."""

    def execute(self) -> None:
        """Run on the host, or queue the run on the stream. A failure is an `EngineError`."""

    def collect(self) -> dict[str, Tensor]:
        """The outputs that the backend allocated in the last run, which now belong to the caller. The binder has waited
        for the stream. Each declares its layout, unless that is linear."""

    def isolate(self, alone: bool) -> bool:
        """Get ready to be captured in a CUDA graph after one more run: until `isolate(False)`, nothing that other calls
        do may spoil that graph. False if it can never be captured."""

    def close(self) -> None: ...
