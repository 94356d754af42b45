"""uvicorn's HTTP connection, with limits on a request's head and on silence, and one system call for each reply."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from engine_io.limits import MAX_HEAD_BYTES, MAX_SILENT_SECONDS

_HTTP2_OFFER = b"\r\nUpgrade: h2c\r\n"


class Corked:
    """A transport that sends what is written in one turn of the loop together.

    uvicorn writes a reply's head and its body apart, and a write costs more than a small model's run.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._parts: list[bytes] = []
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._parts:
            self._loop.call_soon(self._flush)
        self._parts.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        parts, self._parts = self._parts, []
        if parts and not self.is_closing():
            self._transport.writelines(parts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    _head: int | None = 0  # bytes received of the next request's head; `None` once its body has begun
    _heard = False  # since the last look

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.transport = Corked(transport, self.loop)  # type: ignore[assignment]
        self._timer = self.loop.call_later(MAX_SILENT_SECONDS, self._look, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _look(self, unsent_before: int) -> None:
        """Drop a client that has stalled since the last look. uvicorn itself times only the pause between requests."""
        cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
        its_turn = unsent > 0 or not cycle or cycle.response_complete or (cycle.more_body and not self.flow.read_paused)
        if its_turn and not self._heard and unsent == unsent_before:
            self.transport.abort()
        else:
            self._heard = not its_turn  # its time starts once the server has done its part
            self._timer = self.loop.call_later(MAX_SILENT_SECONDS, self._look, unsent)

    def data_received(self, data: Any) -> None:  # bytes, though uvicorn's own annotation differs by version
        self._heard = True
        # Java's client offers HTTP/2 by default. The parser would take the offer as accepted, and drop the body.
        if self._head == 0 and data.find(_HTTP2_OFFER, 0, data.find(b"\r\n\r\n") + 2) > 0:
            data = data.replace(_HTTP2_OFFER, b"\r\n", 1)
        if self._head is not None:
            room = MAX_HEAD_BYTES - self._head
            self._head += len(data)
            if len(data) > room:  # the head must end within the first part
                super().data_received(data[:room])
                data = data[room:]
                if self._head is not None and self._head > MAX_HEAD_BYTES:
                    return self.send_400_response(f"A request's line and headers take at most {MAX_HEAD_BYTES} bytes.")
        if not self.transport.is_closing():
            super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head = None
        super().on_headers_complete()

    def on_chunk_header(self) -> None:
        self._head = len(b"0\r\n")  # the last chunk is followed by trailers, which uvicorn keeps as it keeps headers

    def on_body(self, body: bytes) -> None:
        self._head = None
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head = 0
        super().on_message_complete()
