"""The HTTP server, for OpenAI's and Anthropic's APIs.

The caller's thread owns MLX and runs the scheduler; uvicorn runs on another.
"""

import errno
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from metal_decode.chat.template import NoTemplateError
from metal_decode.errors import SetupError, first_line
from metal_decode.runtime.scheduler import Scheduler
from metal_decode.server import app, memory
from metal_decode.server.auth import AuthMiddleware
from metal_decode.server.openai.requests import Defaults
from metal_decode.server.worker import EngineWorker
from metal_decode.serving.session import Session

_log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 3  # Time to send the last responses.
_KEEP_ALIVE_S = 75  # Longer than clients' own keep-alive, so that none sends a request just as we close.


@dataclass(frozen=True)
class ServerSettings:
    parallel: int
    cache_bytes: int | None
    api_key: str | None
    defaults: Defaults
    origins: Sequence[str] = ()  # Web pages of these origins may use the server.


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. Call this before loading the model, so that a port in use fails at once."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda info: info[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        in_use = getattr(error, "errno", None) == errno.EADDRINUSE
        cause, remedy = ("it is in use", "--port") if in_use else (first_line(error), "--host or --port")
        raise SetupError(f"cannot listen on {host[:100]}, port {port}: {cause}; choose another {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Do not hold tokens back until an ACK arrives.
    return listener


class Server:
    def __init__(self, session: Session, listener: socket.socket, settings: ServerSettings) -> None:
        engine, processor = session.engine, session.input_processor
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        is_local = ipaddress.ip_address(host).is_loopback
        if not (is_local or settings.api_key):
            _log.warning("The server is open to the network, and anyone there can use it. Add --api-key.")
        for name in settings.defaults.template_vars:
            session.warn_if_unused(name)
        try:
            processor.chat_format  # noqa: B018 (an unusable tokenizer or template fails at startup, not per request)
            session.warn_if_never_reasons(settings.defaults.reasoning_budget)
        except NoTemplateError as error:
            _log.warning("Only /v1/completions will work: %s.", error)
        fitting, budget = memory.plan_cache(session, settings.cache_bytes)
        processor.context_length = min(processor.context_length, fitting)
        if not engine.kernels.batch_invariant:
            _log.warning(
                "The %s kernels are not batch-invariant, so batching or prefix caching may change a near-tie. "
                "To get the same tokens as a single run, use --parallel 1 and send cache_prompt: false.",
                engine.kernels.name,
            )
        self.worker = EngineWorker(Scheduler(engine.model, session.draft_setup.speculation, settings.parallel, budget))
        model_name = engine.checkpoint.portable_name
        self._routes = app.Routes(processor, model_name, self.worker, settings.parallel, settings.defaults)
        guarded: ASGIApp = AuthMiddleware(self._routes.app, settings.api_key, is_local, settings.origins)
        if settings.origins:  # A browser's preflight request has no key, so it is answered first.
            guarded = CORSMiddleware(guarded, settings.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
        if "*" in settings.origins and not settings.api_key:
            _log.warning("Every web page that you open can use this server. Add --api-key.")
        config = uvicorn.Config(
            guarded,
            log_config=None,
            log_level="critical",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        )
        self._http, self._listener = uvicorn.Server(config), listener

    def run(self) -> None:
        """Serve until the worker is stopped."""

        def serve_http() -> None:
            try:
                self._http.run([self._listener])
            finally:
                self.worker.stop()

        thread = threading.Thread(target=serve_http, name="http", daemon=True)
        thread.start()
        try:
            _log.info("Listening on %s. Ctrl-C stops it.", self.url)
            self.worker.run()
        finally:
            self._http.should_exit = True
            thread.join(_SHUTDOWN_GRACE_S + 1)
            self._routes.close()

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        """The first signal stops the server after the current step. A second goes to the original handler."""
        signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        originals = {number: handler for number in signals if (handler := signal.getsignal(number)) != signal.SIG_IGN}

        def restore() -> None:
            for number, handler in originals.items():
                signal.signal(number, handler)

        def stop(number: int, frame: object) -> None:
            restore()
            self.worker.stop()

        for number in originals:
            signal.signal(number, stop)
        try:
            yield
        finally:
            restore()
