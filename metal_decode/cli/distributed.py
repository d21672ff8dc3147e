"""What `--distributed` wraps around a command."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

import click

from metal_decode import hub
from metal_decode.cli import console
from metal_decode.distributed import Cluster
from metal_decode.distributed.handshake import Handshake, handshake_of
from metal_decode.distributed.transport import ExitStatus, Transport
from metal_decode.distributed.worker import PipelineWorker
from metal_decode.errors import Error, Terminated, first_line
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels import apple
from metal_decode.utils import progress

_GRACE_S = 2.0
_OWN = ("model", "models", "api_key")  # The model counts by its content, and only rank 0 needs the key.


def _leave(status: int) -> NoReturn:
    """Python's own exit would wait for MLX's threads, which may be waiting for a rank that is gone."""
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(status)


def _terminate() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _on_end(outcome: ExitStatus) -> None:
    """The main thread may be waiting for a key or a request, or be stuck."""

    def insist() -> None:
        time.sleep(_GRACE_S / 4)
        _terminate()
        time.sleep(_GRACE_S)
        _leave(outcome.status)

    if outcome.failure:
        console.say(f"error: {outcome.failure}")
    if outcome.status:
        threading.Thread(target=insist, daemon=True).start()


def _opened(given: dict[str, Any]) -> tuple[Checkpoint, Handshake]:
    context = click.get_current_context()
    options = {"the command": str(context.command.name)}
    for option in context.command.params:
        if option.name in given and option.name not in _OWN:
            value, name = given[option.name], option.opts[0] if isinstance(option, click.Option) else "the prompt"
            options[name] = repr(value.name if isinstance(value, Path) else value)  # A home folder may differ.
    checkpoint = hub.open_checkpoint(
        given.get("model") or next(iter(given.get("models", ())), None), given["tokenizer"]
    )
    return checkpoint, handshake_of(checkpoint, options, given["kernels"])


def _follow(transport: Transport, given: dict[str, Any]) -> None:
    def later(number: int, frame: object) -> None:
        """A terminal's Ctrl-C reaches rank 0 too, which then ends us all."""
        timer = threading.Timer(2 * _GRACE_S, _terminate)
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, later)
    logging.getLogger("metal_decode").setLevel(logging.CRITICAL)
    progress.display.set(progress.silent)
    with apple.exact_float32() if click.get_current_context().command.name == "verify" else nullcontext():
        PipelineWorker(transport, lambda: _opened(given)).follow()


def _lead(transport: Transport, command: Callable[..., None], given: dict[str, Any]) -> int:
    """It tells of an error before the others end, since the launcher then ends it."""
    try:
        command(cluster=Cluster(transport, *_opened(given)), **given)
        console.stdout.require_written()
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except Error as error:
        if not transport.outcome:
            console.say(f"error: {error}")
        return 1
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt, Terminated):
            raise
        console.say("Interrupted.")
        return 130
    return 0


def run(command: Callable[..., None], given: dict[str, Any]) -> NoReturn:
    if len(given.get("models", ())) > 1:
        raise click.UsageError("--distributed takes one model")
    transport = Transport(_on_end)
    try:
        if transport.rank:
            _follow(transport, given)
        status = _lead(transport, command, given)
        if not transport.outcome:
            transport.end(status)
    except BaseException as error:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        if not transport.outcome:
            stopped = isinstance(error, KeyboardInterrupt)
            cause = "was interrupted" if stopped else f"failed ({type(error).__name__}: {first_line(error)})"
            transport.fail(f"rank {transport.rank} {cause}; start them all again")
            if stopped:
                _leave(130)
    assert transport.outcome
    if transport.outcome.status:
        _leave(transport.outcome.status)
    raise SystemExit(0)
