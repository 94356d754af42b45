"""The server: its socket, its threads, and how it stops."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

import uvicorn

from engine_io.errors import ArgumentError, FileError, quoted
from engine_io.integrations.heap import keep_freed_blocks
from engine_io.limits import MAX_SILENT_SECONDS
from engine_io.llm import LLM
from engine_io.serve.app import App
from engine_io.serve.connection import Connection
from engine_io.serve.generate import generate_routes
from engine_io.serve.inference import Inference
from engine_io.serve.models import EngineModel, LanguageModel, Model
from engine_io.serve.openai import OpenAI
from engine_io.serve.options import Options
from engine_io.serve.relay import Relay

if TYPE_CHECKING:
    from engine_io.runtime.engine import Engine

_BACKLOG = 2048


class Server:
    """Serves an engine or a language model under `name`, from threads of its own, until it is closed.

    It is listening when this returns. The keywords are the fields of `Options`. The caller still owns `model`.
    """

    def __init__(self, model: Engine | LLM, name: str = "model", **keywords: Any) -> None:
        options = Options(**keywords)
        if not (name and name.isprintable()):
            raise ArgumentError(f"a model's name must be printable and not empty, got {quoted(name)}; pass --name")
        relay = Relay(options.workers)
        served: Model
        if isinstance(model, LLM):
            served, routes = LanguageModel(model), OpenAI(name, model).routes() | generate_routes(name, model)
        else:
            served, routes = EngineModel(model, relay, options), {}
        config = uvicorn.Config(
            App(name, served, Inference(name, served).routes() | routes, options),
            http=Connection,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=MAX_SILENT_SECONDS,
            timeout_graceful_shutdown=options.drain,  # type: ignore[arg-type]
        )
        self._uvicorn = uvicorn.Server(config)
        listener = _listen(options.host, options.port)
        host, self.port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        keep_freed_blocks()
        self._stopped = relay.start(self._uvicorn.serve([listener]))

    def wait(self, announce: Callable[[], None] = lambda: None) -> None:
        """Serve until SIGTERM or SIGINT, and then drain; a second signal cuts that short. For the main thread.

        `announce` is called once a signal would be handled that way.
        """
        previous = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            announce()
            while not wait([self._stopped], 0.2).done:  # a signal that another thread receives does not end a wait
                pass
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        self.close()

    def close(self) -> None:
        """Stop listening, and wait for the requests that were accepted, for at most `drain` seconds."""
        self._uvicorn.should_exit = True
        self._stopped.result()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_signal(self, *_: object) -> None:
        self._uvicorn.force_exit = self._uvicorn.should_exit
        self._uvicorn.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise FileError(f"cannot listen on {quoted(host)}, port {port}: {reason}; change --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
