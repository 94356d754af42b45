"""Shapes as trtexec spells them: `ids:1x128,mask:1x128`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from engine_io.errors import ArgumentError, LimitError, quoted
from engine_io.limits import MAX_BYTES, MAX_RANK

# An unquoted name runs to the last colon, since TensorFlow's exports have names such as `input:0`.
_ENTRY = re.compile(r"""\s*(?:'([^']+)'|"([^"]+)"|([^,'"\s][^,]*)):([^,:]*)(?:,|\Z)""")
_EXTENTS = re.compile(r"[0-9]+(?: *x *[0-9]+)*")


def parse_shapes(text: str) -> dict[str, tuple[int, ...]]:
    """`"ids:1x128,scale:scalar"` as `{"ids": (1, 128), "scale": ()}`. A name with a comma goes in quotes."""
    shapes: dict[str, tuple[int, ...]] = {}
    text, position = text.strip(), 0
    while position < len(text):
        entry = _ENTRY.match(text, position)
        if not entry:
            raise ArgumentError(f"expected NAME:SHAPE, such as ids:1x128,mask:1x128, got {quoted(text)}")
        name = entry[1] or entry[2] or entry[3].rstrip()
        if name in shapes:
            raise ArgumentError(f"{quoted(name)} is given two shapes in {quoted(text)}; keep one")
        shapes[name] = _parse_extents(name, entry[4].strip().lower())
        position = entry.end()
    return shapes


def _parse_extents(name: str, text: str) -> tuple[int, ...]:
    if text == "scalar":
        return ()
    if not _EXTENTS.fullmatch(text):
        raise ArgumentError(
            f'shape of {quoted(name)}: expected whole numbers joined by x, such as 1x128, or "scalar"; '
            f"got {quoted(text)}"
        )
    extents = [extent.strip() for extent in text.split("x")]
    if len(extents) > MAX_RANK or any(len(extent) > 19 or int(extent) > MAX_BYTES for extent in extents):
        raise LimitError(f"shape of {quoted(name)}: expected at most {MAX_RANK} axes below 2**63, got {quoted(text)}")
    return tuple(map(int, extents))


def format_shapes(shapes: Mapping[str, Sequence[object]]) -> str:
    """The text that `parse_shapes` reads as `shapes`."""
    return ",".join(
        (f"'{name}'" if "," in name else name) + ":" + ("x".join(map(str, shape)) or "scalar")
        for name, shape in shapes.items()
    )
