"""The fixed memory through which small tensors travel together."""

from __future__ import annotations

from engine_io.memory.pool import DEVICE_ALIGNMENT, HOST_ALIGNMENT
from engine_io.ops.create import pack, uninitialised
from engine_io.runtime.execution.outputs import Outlet, Place
from engine_io.runtime.planning.plan import Plan
from engine_io.types.dtype import DType
from engine_io.types.location import CPU, CPU_PINNED, GPU


class Slab:
    """The same bytes as the host sees them and as the engine does: one block, or a pinned one and its twin on a GPU."""

    def __init__(self, size: int, device: int | None) -> None:
        self.size = size
        self.host = uninitialised((size,), DType.UINT8, CPU if device is None else CPU_PINNED, device or 0)
        self.engine = self.host if device is None else uninitialised((size,), DType.UINT8, GPU, device)


class SlabLayout:
    """Offsets in a slab: inputs, inputs that become outputs, wanted outputs, and the rest. In that order one upload
    covers the inputs, and one download the wanted outputs."""

    def __init__(self, plan: Plan, outlets: dict[str, Outlet], device: int | None) -> None:
        staged = [name for name, route in plan.routes.items() if route.staged]
        staged.sort(key=set(plan.aliases.values()).__contains__)
        outputs = [name for name, outlet in outlets.items() if outlet.place is Place.SLAB]
        own = sorted((name for name in outputs if name not in plan.aliases), key=lambda n: not outlets[n].destination)
        sizes = [plan.routes[name].nbytes for name in staged] + [outlets[name].nbytes for name in own]
        offsets, self.size = pack(sizes, HOST_ALIGNMENT if device is None else DEVICE_ALIGNMENT)
        self.inputs = dict(zip(staged, offsets, strict=False))
        self.outputs = dict(zip(own, offsets[len(staged) :], strict=True))
        self.outputs |= {name: self.inputs[plan.aliases[name]] for name in outputs if name in plan.aliases}
        self.upload = _extent([(at, plan.routes[name].nbytes) for name, at in self.inputs.items()])
        self.download = _extent([(at, outlets[n].nbytes) for n, at in self.outputs.items() if outlets[n].destination])


def _extent(blocks: list[tuple[int, int]]) -> range:
    """The offsets from the first to the last byte of (offset, size) blocks."""
    blocks = [block for block in blocks if block[1]]
    return range(min(blocks)[0], sum(max(blocks))) if blocks else range(0)
