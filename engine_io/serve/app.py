"""The ASGI application: finds a request's route, checks its key, and turns whatever happens into a reply."""

from __future__ import annotations

import logging
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Mapping
from hmac import compare_digest
from time import perf_counter
from typing import Any

import msgspec

from engine_io.errors import EngineIOError, printable, quoted
from engine_io.llm import QueueFullError
from engine_io.serve.exchange import JSON, Events, Receive, Refusal, Reply, Request, Route, gone
from engine_io.serve.metrics import Metrics
from engine_io.serve.models import Model
from engine_io.serve.options import Options

Send = Callable[[dict[str, Any]], Awaitable[None]]

log = logging.getLogger("engine_io.serve")
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class App:
    def __init__(self, name: str, model: Model, routes: Mapping[str, Route], options: Options) -> None:
        self._name, self._model, self._limit = name, model, options.max_body
        self._key = (options.api_key or "").encode()
        self._metrics = Metrics(name, model.figures)
        self._routes = {**routes, "/metrics": Route("metrics", "GET", self._metrics.report)}

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        start, path, status = perf_counter(), scope["path"], 503
        request, route = Request(scope["headers"], receive, self._limit), self._routes.get(path)
        try:
            try:
                if self._key and not (route and route.open):
                    self._check_key(request)
                if route is None or route.method != scope["method"]:
                    route = self._find(scope["method"], path)
                reply = await route.handler(request)
            except (Exception, CancelledError) as error:
                reply = self._failure(error, request, path)
            if isinstance(reply, Reply):
                body, headers, status = reply
                headers = [*headers, (b"content-length", b"%d" % len(body))]
                await send({"type": "http.response.start", "status": status, "headers": headers})
                await send({"type": "http.response.body", "body": body})
            else:
                status = await self._stream(reply, send, request, path)
        finally:
            request.close()
            self._metrics.observe(route.label if route else "unknown", status, perf_counter() - start)

    def _check_key(self, request: Request) -> None:
        scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not compare_digest(token.strip(), self._key):
            problem = 'the API key is missing or wrong; send it in the header "Authorization: Bearer KEY"'
            raise Refusal(401, problem, "invalid_api_key", [(b"www-authenticate", b"Bearer")])

    def _find(self, method: str, path: str) -> Route:
        """The route for a request that does not name one exactly."""
        route = self._routes.get(path.removesuffix("/"))
        if route is None:
            hint = f"this server has version 1 of the model {quoted(self._name)}"
            raise Refusal(404, f"there is nothing at {quoted(path)}; {hint}", "not_found")
        if route.method != ("GET" if method == "HEAD" else method):
            allow = [(b"allow", route.method.encode())]
            raise Refusal(405, f"{quoted(path)} takes {route.method}, got {method}", headers=allow)
        return route

    async def _stream(self, events: Events, send: Send, request: Request, path: str) -> int:
        """Send `events`, and return the status that they would have had as one reply."""
        await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
        last, status = events.end, 200
        try:
            async for document in events.documents:
                event = b"data: %b\n\n" % msgspec.json.encode(document)
                await send({"type": "http.response.body", "body": event, "more_body": True})
        except (Exception, CancelledError) as error:
            last, _, status = self._failure(error, request, path)
        await send({"type": "http.response.body", "body": last and b"data: %b\n\n" % last})
        return status

    def _failure(self, error: BaseException, request: Request, path: str) -> Reply:
        """The reply for `error`, in the shape of the protocol that `path` belongs to."""
        refusal = gone() if request.abandoned else self._refusal(error)
        details: Any = "\n".join(map(printable, str(refusal).split("\n")))
        if path.startswith("/v1/"):
            kind = _KINDS.get(refusal.status, "invalid_request_error")
            details = {"message": details, "type": kind, "param": getattr(error, "param", None), "code": refusal.code}
        retry = [(b"retry-after", b"1")] if refusal.status == 429 else []
        return Reply(msgspec.json.encode({"error": details}), [*JSON, *refusal.headers, *retry], refusal.status)

    def _refusal(self, error: BaseException) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, CancelledError):
            return Refusal(503, "the server stopped before this request was done")
        if isinstance(error, QueueFullError):
            return Refusal(429, str(error), "queue_full")
        if not isinstance(error, EngineIOError):
            log.error("a request failed unexpectedly", exc_info=error)
            return Refusal(500, f"the server failed with {type(error).__name__}; its log has the details")
        if isinstance(error, ValueError):
            return Refusal(400, str(error))
        log.error("a request failed: %s", printable(str(error)))
        return Refusal(500 if self._model.ready else 503, str(error))
