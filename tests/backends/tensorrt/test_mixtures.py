"""Seeded mixtures of everything at once: places, views, streams, profiles, state and bindings, against NumPy."""

import math
import random

import numpy as np
import pytest

import engine_io as eio
from tests.backends.tensorrt.models import ACCUMULATE, ALIAS, assert_equal, rows

PROFILES = [{name: [(n, 3) for n in bounds] for name in ("state", "x")} for bounds in ((0, 1, 2), (3, 4, 4))]
PLACES = ["cpu", "cpu_pinned", "gpu", "gpu"]


class Mixer:
    """Keeps tensors beside the values that they must have, and reads them late, as a wait would hide races."""

    def __init__(self, seed, engines):
        self.random, self.engines = random.Random(seed), engines
        self.streams = [None, eio.Stream(), eio.Stream(), eio.Stream.of(None, 0)]
        self.kept, self.bindings = [], {}

    def place(self, values):
        """`values` somewhere, perhaps misaligned or strided."""
        location, stream = self.random.choice(PLACES), self.random.choice(self.streams)
        spread, view = self.random.choice(
            [(values, np.s_[:]), (np.concatenate([rows(1), values]), np.s_[1:]), (values.repeat(2, 0), np.s_[::2])]
        )
        return eio.clone(spread, location, stream=stream)[view]

    def operand(self, count):
        fitting = [pair for pair in self.kept if len(pair[1]) == count and abs(pair[1]).max(initial=0) < 1e5]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        values = rows(count, self.random.randrange(100))
        return self.place(values), values

    def step(self):
        choose, count = self.random.choice, self.random.randrange(5)
        engine, options = choose(self.engines), {"stream": choose(self.streams), "location": choose(PLACES)}
        (state, before), (x, added) = self.operand(count), self.operand(count)
        how = choose(["run", "run", "submit", "out", "state", "binding"])
        if how == "binding":
            key = (engine, count, options.pop("location"))
            if key not in self.bindings or self.random.random() < 0.1:
                self.bindings[key] = engine.bind({"state": eio.clone(state, "gpu"), "x": rows(count)}, location=key[2])
            for name, tensor in (("state", state), ("x", x)):
                eio.copy(self.bindings[key].inputs[name], tensor, stream=choose(self.streams))
            result = {
                name: eio.clone(t, stream=choose(self.streams)) for name, t in self.bindings[key].run(**options).items()
            }
        else:
            if how == "out":
                options["out"] = {choose(["next", "y"]): self.place(rows(count))}
            if how == "state":
                state = eio.clone(state, "gpu", stream=choose(self.streams))
                options["out"] = {"next": state}
            feed = {"state": state, "x": x}
            result = engine.submit(feed, **options).wait() if how == "submit" else engine.run(feed, **options)
        self.kept += [(result["next"], before + added), (result["y"], -added)]
        while len(self.kept) > 24:
            pair = self.kept.pop(self.random.randrange(len(self.kept)))
            if self.random.random() < 0.2:
                assert_equal(*pair)


@pytest.mark.parametrize("seed", range(3))
def test_any_mixture_gives_numpys_values_with_no_race(gpu, load, seed):
    if gpu:
        gpu.patience, gpu.memory.reuse_addresses, gpu.pageable_copies_block = (0, 2, math.inf)[seed % 3], True, seed % 2
    mixer = Mixer(seed, [load(ACCUMULATE, PROFILES, aliases=ALIAS), load(ACCUMULATE, PROFILES)])
    for _ in range(120):
        mixer.step()
    for pair in mixer.kept:
        assert_equal(*pair)
