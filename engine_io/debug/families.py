"""Folding families such as `past_key_values.N.key` into one row each, so that the odd member stands out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import groupby

_LEAST = 4  # members worth folding
_INDEX = re.compile(r"(?<![^\W_])[0-9]{1,9}(?![^\W_])|(?<![0-9])[0-9]{1,9}$")  # a word of digits, or digits at the end


@dataclass(frozen=True)
class Group:
    """One tensor, or several of a family that are alike."""

    label: str
    """A family's gives the count of its members or, where it takes several rows, their indexes."""
    names: list[str]


def pattern(name: str) -> tuple[str, ...]:
    """What the members of a family have in common: the text before and after their first index."""
    return tuple(_INDEX.split(name, maxsplit=1))


def fold(names: Iterable[str], traits: Callable[[str], Hashable] | None) -> list[Group]:
    """`names` in their order, with those of one family and equal `traits` together. With no `traits`, none are."""
    alike: dict[Hashable, list[str]] = {}
    order = {name: position for position, name in enumerate(names)}
    for name in order:
        alike.setdefault((pattern(name), traits(name)) if traits else name, []).append(name)
    kinds = Counter(pattern(members[0]) for members in alike.values() if len(members) >= _LEAST)
    groups = []
    for members in alike.values():
        if len(members) < _LEAST:
            groups += [Group(name, [name]) for name in members]
            continue
        before, after = family = pattern(members[0])
        indexes = [int(name[len(before) : len(name) - len(after)]) for name in members]
        which = f"N={_ranges(indexes)}" if kinds[family] > 1 else len(members)
        groups.append(Group(f"{before}N{after} ({which})", members))
    return sorted(groups, key=lambda group: order[group.names[0]])


def _ranges(indexes: list[int]) -> str:
    """Such as "0..6,8,10..11"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(indexes)), key=lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(parts if len(parts) <= 6 else [*parts[:4], "...", parts[-1]])
