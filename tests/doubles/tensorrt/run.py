"""One queued run: what was bound when it was queued, and its results between being computed and being written."""

from typing import NamedTuple

from tests.doubles.tensorrt.formats import Format


class Bound(NamedTuple):
    address: int
    shape: tuple[int, ...]
    bits: int
    format: Format

    @property
    def nbytes(self):
        return self.format.nbytes(self.shape, self.bits)

    @property
    def span(self):
        return self.address, self.nbytes


class Run:
    """Holds no context and no engine: queued work keeps nothing alive."""

    def __init__(self, graph, inputs, constants, violate):
        self._graph, self._inputs, self._constants, self._violate = graph, inputs, constants, violate
        self.results = None

    def compute(self, memories):
        feed = dict(self._constants)
        for (name, bound), memory in zip(self._inputs.items(), memories, strict=True):
            linear, zero_padding = bound.format.to_linear(memory, bound.shape, bound.bits)
            if not zero_padding:
                self._violate(f"the padding of {name} is not zero")
            if self._graph.inputs[name].dtype == "BOOL" and linear.max(initial=0) > 1:
                self._violate(f"{name} holds bytes that are neither 0 nor 1")
            feed[name] = (bound.shape, linear)
        self.results = self._graph.compute(feed)

    def take(self, outputs):
        """The memory of each of `outputs`."""
        results, self.results = self.results, None
        for name, bound in outputs.items():
            assert results[name][0] == bound.shape, f"the shape of {name} depends on data: tell make_plan so"
        return [bound.format.from_linear(results[name][1], bound.shape, bound.bits) for name, bound in outputs.items()]
