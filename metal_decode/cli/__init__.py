"""The command-line interface. Each command imports heavy modules only when it runs, so that --help is instant."""

import signal
from typing import Any, NoReturn

import click

from metal_decode.cli import (
    bench,
    compare,
    console,
    diagnostics,
    evaluate,
    generate,
    models,
    profile,
    report,
    serve,
    streams,
)
from metal_decode.errors import Error, Terminated, first_line


def _raise_terminated(signum: int, frame: object) -> NoReturn:
    raise Terminated


def _fail(message: str, status: int = 1) -> NoReturn:
    console.say(message)
    raise SystemExit(status)


class _MainGroup(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            return super().main(*args, **kwargs)
        except OSError as error:  # An OS error that the library did not handle, or a failure to print the help.
            streams.Stdout().write("")  # Flush stdout, or silence it if that fails.
            where = f"{str(error.filename)[:300]}: " if error.filename else ""
            _fail(f"error: {where}{error.strerror or first_line(error)}; check the path, its permissions and the disk")

    def invoke(self, context: click.Context) -> Any:
        try:
            with console.reporting():
                return super().invoke(context)
        except Error as error:
            _fail(f"error: {error}")
        except MemoryError as error:
            _fail(f"error: out of memory ({first_line(error)}); use a smaller model, or fewer positions")
        except KeyboardInterrupt:
            _fail("Interrupted.", 130)


@click.group(cls=_MainGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="metal-decode")
def main() -> None:
    """Decode GGUF models on Apple MLX, and compare the speed with llama.cpp.

    In every command, MODEL is a GGUF or llama2.c file, a safetensors folder, owner/repo[:QUANT] on Hugging Face, a
    name in Ollama's store, or one of smollm2, smollm2-1.7b, openchat and openchat-shape.
    """
    # SIGTERM and SIGHUP run the same cleanup as Ctrl-C. A signal that nohup ignores stays ignored.
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) == signal.SIG_DFL:
            signal.signal(signum, _raise_terminated)


for _command in (
    *(bench.bench, compare.compare, report.report),
    *(generate.generate, generate.chat, serve.serve, generate.tokenize),
    *(evaluate.verify, evaluate.perplexity),
    *(diagnostics.inspect, diagnostics.doctor, profile.profile),
    models.models,
):
    main.add_command(_command)
