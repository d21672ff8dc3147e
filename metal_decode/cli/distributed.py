"""Run a command with `--distributed` (pipeline parallelism): rank 0 runs the command, and the others are workers."""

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
# Ranks may differ in these parameters: the model is compared by content, and only rank 0 uses the other two.
_UNCOMPARED_PARAMS = ("model", "models", "api_key", "output")


def _exit_now(status: int) -> NoReturn:
    """Skip Python's normal exit: it waits for MLX's threads, which may be waiting for a rank that is gone."""
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(status)


def _terminate() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _on_end(outcome: ExitStatus) -> None:
    """Report how the run ended. On failure, force this rank to exit: its main thread may be blocked or stuck."""

    def force_exit() -> None:
        time.sleep(_GRACE_S / 4)
        _terminate()
        time.sleep(_GRACE_S)
        _exit_now(outcome.status)

    if outcome.failure:
        console.say(f"error: {outcome.failure}")
    if outcome.status:
        threading.Thread(target=force_exit, daemon=True).start()


def _open_model(params: dict[str, Any]) -> tuple[Checkpoint, Handshake]:
    context = click.get_current_context()
    options = {"the command": str(context.command.name)}
    for option in context.command.params:
        if option.name in params and option.name not in _UNCOMPARED_PARAMS:
            value = params[option.name]
            name = option.opts[0] if isinstance(option, click.Option) else "the prompt"
            options[name] = repr(value.name if isinstance(value, Path) else value)  # Folders differ between hosts.
    model = params.get("model") or next(iter(params.get("models", ())), None)
    checkpoint = hub.open_checkpoint(model, params["tokenizer"])
    return checkpoint, handshake_of(checkpoint, options, params["kernels"])


def _run_worker(transport: Transport, params: dict[str, Any]) -> None:
    def terminate_later(signum: int, frame: object) -> None:
        """Give rank 0, which gets the terminal's Ctrl-C too, time to stop every rank cleanly."""
        timer = threading.Timer(2 * _GRACE_S, _terminate)
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, terminate_later)
    logging.getLogger("metal_decode").setLevel(logging.CRITICAL)
    progress.display.set(progress.silent)
    with apple.exact_float32() if click.get_current_context().command.name == "verify" else nullcontext():
        PipelineWorker(transport, lambda: _open_model(params)).run()


def _run_rank0(transport: Transport, command: Callable[..., None], params: dict[str, Any]) -> int:
    """Run the command and return its status. Print any error here: once the workers exit, the launcher kills rank 0."""
    try:
        command(cluster=Cluster(transport, *_open_model(params)), **params)
        console.stdout.require_written()
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except Error as error:
        if not transport.exit_status:
            console.say(f"error: {error}")
        return 1
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt, Terminated):
            raise
        console.say("Interrupted.")
        return 130
    return 0


def run(command: Callable[..., None], params: dict[str, Any]) -> NoReturn:
    if len(params.get("models", ())) > 1:
        raise click.UsageError("--distributed takes one model")
    transport = Transport(_on_end)
    try:
        if transport.rank:
            _run_worker(transport, params)
        status = _run_rank0(transport, command, params)
        if not transport.exit_status:
            transport.end(status)
    except BaseException as error:
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, signal.SIG_IGN)
        if not transport.exit_status:
            interrupted = isinstance(error, KeyboardInterrupt)
            cause = "was interrupted" if interrupted else f"failed ({type(error).__name__}: {first_line(error)})"
            transport.fail(f"rank {transport.rank} {cause}; start them all again")
            if interrupted:
                _exit_now(130)
    assert transport.exit_status
    if transport.exit_status.status:
        _exit_now(transport.exit_status.status)
    raise SystemExit(0)
