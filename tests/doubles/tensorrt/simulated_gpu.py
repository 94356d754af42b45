"""What the stand-in needs of a GPU, taken straight from the simulator, so that it makes no driver call of its own."""

from tests.doubles.cuda.streams import Event, Task


class SimulatedGpu:
    def __init__(self, sim):
        self._sim = sim
        self.lock, self.violate, self.intercept = sim.lock, sim.violate, sim.intercept

    @property
    def present(self):
        return not self._sim.no_device

    @property
    def broken(self):
        return bool(self._sim.sticky)

    def count(self, name):
        with self.lock:
            self._sim.calls[name] += 1

    def current_device(self):
        return self._sim.device if self._sim.thread.contexts else None

    def allocate(self, nbytes):
        with self.lock:
            self._sim.unsafe_call()
            return self._sim.memory.allocate(nbytes, self._sim.device, False, self._sim.tick()).address

    def free(self, address):
        with self.lock:
            self._sim.free(self._sim.memory.live[address])
            self._sim.unsafe_call()

    def kind_of(self, address):
        """Whether `address` is in "device", "pinned" or "pageable" memory."""
        with self.lock:
            found = self._sim.memory.holding(address, 0)
        return "pageable" if found is None else "pinned" if found.pinned else "device"

    def is_capturing(self, stream):
        return self._sim.stream(stream).capture is not None

    def wait(self, stream):
        stream = self._sim.stream(stream)
        with self.lock:
            self._sim.spoil([stream.capture] if stream.capture else [])
            self._sim.finish(stream.last)

    def record(self, event, stream):
        stream, event = self._sim.stream(stream), self._sim.lookup(event, Event)
        with self.lock:
            event.record, event.capture = self._sim.enqueue(stream, Task("an event")), stream.capture

    def read(self, stream, spans, receive, workspace, on_replay=None):
        """When `stream` gets there, overwrite the spans of `workspace` and call `receive` with the bytes of `spans`."""

        def action(access):
            for span in workspace:
                access.write(*span).fill(0xEE)
            receive([access.read(*span).copy() for span in spans])

        self._enqueue(stream, action, [*spans, *workspace], on_replay)

    def write(self, stream, spans, supply, workspace):
        """When `stream` gets there, overwrite the spans of `workspace` and fill `spans` with what `supply` returns."""

        def action(access):
            for span in workspace:
                access.write(*span).fill(0xEE)
            for span, data in zip(spans, supply(), strict=True):
                access.write(*span)[:] = data

        self._enqueue(stream, action, [*spans, *workspace], None)

    def _enqueue(self, stream, action, spans, on_replay):
        with self.lock:
            uses = tuple(filter(None, (self._sim.memory.find(address) for address, _ in spans)))
            self._sim.enqueue(self._sim.stream(stream), Task("an engine's run", action, uses, on_replay))
