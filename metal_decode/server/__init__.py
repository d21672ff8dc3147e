"""An OpenAI-compatible server. The caller's thread owns MLX and runs the scheduler; uvicorn has another."""

import errno
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn

from metal_decode.chat.template import NoTemplateError
from metal_decode.errors import SetupError, first_line
from metal_decode.runtime.scheduler import Scheduler
from metal_decode.server import app, memory
from metal_decode.server.auth import AuthMiddleware
from metal_decode.server.openai.requests import Defaults
from metal_decode.server.worker import EngineWorker
from metal_decode.serving.session import Session

_log = logging.getLogger(__name__)

_FAREWELL_S = 3  # For the last answers to be sent.
_KEEP_ALIVE_S = 75  # Longer than clients keep theirs, or one may send just as we close.


@dataclass(frozen=True)
class ServerSettings:
    parallel: int
    cache_bytes: int | None
    api_key: str | None
    defaults: Defaults


def listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port fails at once."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        cause, remedy = ("it is in use", "--port") if taken else (first_line(error), "--host or --port")
        raise SetupError(f"cannot listen on {host[:100]}, port {port}: {cause}; choose another {remedy}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a token would wait for the last one's ACK.
    return listener


class Server:
    def __init__(self, session: Session, listener: socket.socket, settings: ServerSettings) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        is_local = ipaddress.ip_address(host).is_loopback
        if not (is_local or settings.api_key):
            _log.warning("The server is open to the network, and anyone there can use it. Add --api-key.")
        for name in settings.defaults.template_vars:
            session.warn_if_unused(name)
        try:
            session.input_processor.chat_format  # noqa: B018 (an unusable tokenizer or template fails now, and not in each request)
        except NoTemplateError as error:
            _log.warning("Only /v1/completions will work: %s.", error)
        session.input_processor.context_length, budget = memory.share(session, settings.cache_bytes)
        engine = session.engine
        if not engine.kernels.batch_invariant:
            _log.warning(
                "On the %s kernels, sharing a pass or reusing a prefix may round differently, and so change a "
                "near-tie. For a plain run's tokens, use --parallel 1 and send cache_prompt: false.",
                engine.kernels.name,
            )
        self.worker = EngineWorker(Scheduler(engine.model, session.draft_setup.speculation, settings.parallel, budget))
        self._routes = app.Routes(
            session.input_processor, engine.checkpoint.spelling, self.worker, settings.parallel, settings.defaults
        )
        config = uvicorn.Config(
            AuthMiddleware(self._routes.app, settings.api_key, is_local),
            log_config=None,
            log_level="critical",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_FAREWELL_S,
        )
        self._http, self._listener = uvicorn.Server(config), listener

    def run(self) -> None:
        """Until the worker is told to stop."""

        def speak_http() -> None:
            try:
                self._http.run([self._listener])
            finally:
                self.worker.stop()

        thread = threading.Thread(target=speak_http, name="http", daemon=True)
        thread.start()
        try:
            _log.info("Listening on %s. Ctrl-C stops it.", self.url)
            self.worker.run()
        finally:
            self._http.should_exit = True
            thread.join(_FAREWELL_S + 1)
            self._routes.close()

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        """The first lets the present pass end. A second acts as it would have."""
        ours = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        before = {number: old for number in ours if (old := signal.getsignal(number)) != signal.SIG_IGN}

        def restore() -> None:
            for number, old in before.items():
                signal.signal(number, old)

        def stop(number: int, frame: object) -> None:
            restore()
            self.worker.stop()

        for number in before:
            signal.signal(number, stop)
        try:
            yield
        finally:
            restore()
