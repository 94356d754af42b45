"""uvicorn's HTTP connection, with a limit on the head of a request, which it would buffer without end."""

from __future__ import annotations

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from engine_io.limits import MAX_HEAD_BYTES


class Connection(HttpToolsProtocol):
    _head: int | None = 0  # bytes received of the next request's head; `None` once its body has begun

    def data_received(self, data: bytes) -> None:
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

    def on_message_complete(self) -> None:
        self._head = 0
        super().on_message_complete()
