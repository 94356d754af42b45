"""One HTTP request, and the replies that a route can give it."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from engine_io.errors import EngineIOError, FormatError, quoted
from engine_io.limits import MAX_PROMPT_BODY_BYTES
from engine_io.serve.documents import OBJECT, read_json

Receive = Callable[[], Awaitable[dict[str, Any]]]
Headers = Sequence[tuple[bytes, bytes]]

JSON = ((b"content-type", b"application/json"),)
_WINDOWS = {b"gzip": 31, b"deflate": 15}  # zlib's `wbits` for each coding
_ALIGNMENT = 16  # of the data in a `bytes`


class Refusal(EngineIOError):
    """A request that gets a particular status."""

    def __init__(self, status: int, message: str, code: str | None = None, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


class Reply(NamedTuple):
    body: bytes = b""
    headers: Headers = ()
    status: int = 200


class Events(NamedTuple):
    """A reply of server-sent events, each a JSON document, and then `end` if there is one."""

    documents: AsyncIterator[Any]
    end: bytes = b""


Handler = Callable[["Request"], Awaitable[Reply | Events]]


class Route(NamedTuple):
    label: str
    """Its name in the metrics."""
    method: str
    handler: Handler
    open: bool = False
    """Whether it needs no key."""


def json_reply(document: Any) -> Reply:
    return Reply(msgspec.json.encode(document), JSON)


def constant(document: Any) -> Handler:
    async def handler(request: Request) -> Reply:
        return json_reply(document)

    return handler


class Request:
    """A request whose body has not been read."""

    __slots__ = ("_limit", "_receive", "_watcher", "headers")

    def __init__(self, headers: Headers, receive: Receive, limit: int) -> None:
        self.headers = dict(headers)
        self._receive, self._limit = receive, limit
        self._watcher: asyncio.Future[Any] | None = None

    async def body(self, align: int = 0) -> memoryview:
        """The whole body, inflated, and placed so that byte `align` is aligned for any type."""
        if int(self.headers.get(b"content-length", 0)) > self._limit:
            raise self._too_large("is")
        padding = -align % _ALIGNMENT
        parts, size, more = [bytes(padding)], 0, True
        while more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise gone()
            parts.append(message["body"])
            size, more = size + len(parts[-1]), message["more_body"]
            if size > self._limit:
                raise self._too_large("is")
        if b"content-encoding" in self.headers:
            parts[1:] = [await asyncio.to_thread(self._inflate, b"".join(parts[1:]))]
        return memoryview(b"".join(parts))[padding:]

    async def json(self) -> dict[str, Any]:
        """The body of a request for text, as a JSON object without its nulls."""
        self._limit = min(self._limit, MAX_PROMPT_BODY_BYTES)
        document = read_json(bytes(await self.body()), OBJECT)
        return {key: value for key, value in document.items() if value is not None}

    def on_end(self, cancel: Callable[[], None]) -> None:
        """Call `cancel` when the client leaves, or else when the reply has gone."""
        self.watch().add_done_callback(lambda _: cancel())

    def watch(self) -> asyncio.Future[Any]:
        """Start to notice whether the client leaves. Read the body first."""
        self._watcher = self._watcher or asyncio.ensure_future(self._receive())
        return self._watcher

    @property
    def abandoned(self) -> bool:
        """Whether the client is known to have left."""
        return bool(self._watcher and self._watcher.done() and not self._watcher.cancelled())

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    def accepted_coding(self) -> bytes | None:
        """The compression that the client asks for.

        General HTTP libraries offer several codings on every request, and tensors travel quicker than they compress.
        So only an offer of one coding, as Triton's clients make on demand, counts as asking.
        """
        offer = self.headers.get(b"accept-encoding")
        return offer if offer in _WINDOWS else None

    def _inflate(self, packed: bytes) -> bytes:
        coding = self.headers[b"content-encoding"].lower()
        if coding in (b"", b"identity"):
            return packed
        if coding not in _WINDOWS:
            raise Refusal(415, f"Content-Encoding: expected gzip or deflate, got {quoted(coding.decode('latin-1'))}")
        try:
            # The size first, a block at a time, so that a bomb is never held in memory.
            inflater, size = zlib.decompressobj(_WINDOWS[coding]), 0
            for start in range(0, len(packed), 2**12):
                size += len(inflater.decompress(packed[start : start + 2**12]))
                if size > self._limit:
                    raise self._too_large("inflates to")
                if inflater.unused_data:
                    raise zlib.error("there is more data after the end of the stream")
            return zlib.decompress(packed, _WINDOWS[coding], size)
        except zlib.error as error:
            raise FormatError(f"cannot inflate the body as {coding.decode()}: {error}") from None

    def _too_large(self, verb: str) -> Refusal:
        problem = f"the body {verb} more than the limit of {self._limit} bytes"
        way = "" if self._limit == MAX_PROMPT_BODY_BYTES else ", or serve with a larger --max-body"
        return Refusal(413, f"{problem}; send less{way}", "body_too_large")


def gone() -> Refusal:
    """What ends a request whose client has left. Only the metrics see it, under the status that nginx uses."""
    return Refusal(499, "the client left")


def compress(reply: Reply, coding: bytes) -> Reply:
    packer = zlib.compressobj(1, wbits=_WINDOWS[coding])
    return Reply(packer.compress(reply.body) + packer.flush(), [*reply.headers, (b"content-encoding", coding)])
