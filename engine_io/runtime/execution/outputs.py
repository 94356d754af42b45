"""The way of each output from the engine: where it is written, and how it reaches the caller."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from math import prod
from typing import Any, NamedTuple

from engine_io.ops.copy import clone, copy, to
from engine_io.ops.relayout import relayout
from engine_io.runtime.backend import Backend
from engine_io.runtime.planning.checks import wrong_target
from engine_io.runtime.planning.plan import Plan
from engine_io.tensor.tensor import Tensor
from engine_io.types.layout import NCHW, Layout
from engine_io.types.location import GPU, Location
from engine_io.types.sizes import Shape
from engine_io.types.spec import TensorSpec


class Place(Enum):
    """Where the engine writes an output."""

    TARGET = "the memory that out= names"
    SLAB = "a slab at a fixed address, with the other small outputs"
    INPUT = "a copy of the input that it updates"
    FRESH = "new memory"
    BACKEND = "memory that the runtime allocates once it knows the shape"


class Outlet(NamedTuple):
    """One output of a frame. Its shapes and size mean nothing where the backend allocates it."""

    spec: TensorSpec
    place: Place
    shape: Shape
    layout: Layout
    memory_shape: Shape
    nbytes: int
    destination: Location | None
    """Where the caller wants it, if at all."""

    def declared(self, memory: Tensor) -> Tensor:
        return memory if self.layout is NCHW else memory.with_layout(self.layout, self.shape)

    def deliver(self, produced: Tensor, target: Tensor | None, device: int | None, stream: Any) -> Tensor:
        """What the engine wrote, as the caller's own tensor."""
        borrowed = self.place is Place.SLAB
        stream = None if borrowed else stream  # the next run rewrites the slab, so its copy cannot be left running
        if target is None:
            assert self.destination
            if self.layout is not NCHW:
                produced = relayout(produced, NCHW, stream=stream)
            return (clone if borrowed else to)(produced, self.destination, device, stream)
        if self.place is Place.TARGET:
            return target
        if self.layout is NCHW:
            copy(target.with_layout(None), produced, stream)
        else:
            relayout(produced, target.layout or NCHW, out=target, stream=stream)
        return target


def place_outputs(backend: Backend, plan: Plan, computed: Mapping[str, Shape | None]) -> dict[str, Outlet]:
    """An outlet for each output of a call, given the shapes that the backend `computed`."""
    outlets = {}
    for name, known in computed.items():
        spec, alias, target = backend.outputs[name], plan.aliases.get(name), plan.targets.get(name)
        known = plan.shapes[alias] if alias else known
        if target and known is not None and known != target.shape:
            raise wrong_target(spec, known, target.shape)
        # Only a backend that never computes shapes is trusted to refuse a wrong one.
        in_place = target and not target.detour and (known is not None or backend.device is None)
        shape = target.shape if target and in_place else plan.guesses.get(name) if known is None else known
        layout = spec.layouts[plan.profile]
        memory_shape = () if shape is None else layout.memory_shape(shape, spec.dtype)
        nbytes = spec.dtype.nbytes(prod(memory_shape))
        destination = target.location if target else plan.location if name in plan.wanted else None
        if in_place or shape is None:
            place = Place.TARGET if in_place else Place.BACKEND
        elif alias:
            place = Place.SLAB if plan.routes[alias].staged else Place.INPUT
        else:
            stays = destination is GPU and backend.device is not None
            place = Place.SLAB if nbytes <= plan.small and not stays else Place.FRESH
        outlets[name] = Outlet(spec, place, shape or (), layout, memory_shape, nbytes, destination)
    return outlets
