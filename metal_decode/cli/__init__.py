"""The command line: parse, call, print. Commands import what they need when they run, so that help is instant."""

import signal
from typing import Any, NoReturn

import click

from metal_decode.cli import bench, diagnostics, evaluate, generate, models, report, serve, streams
from metal_decode.errors import Error, Terminated, first_line


def _interrupt(number: int, frame: object) -> NoReturn:
    raise Terminated


def _fail(message: str, status: int = 1) -> NoReturn:
    from metal_decode.cli import console

    console.say(message)
    raise SystemExit(status)


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        try:
            return super().main(*args, **options)
        except OSError as error:  # What the library did not foresee, and help that cannot be printed.
            streams.give_up_on_stdout()
            where = f"{str(error.filename)[:300]}: " if error.filename else ""
            _fail(f"error: {where}{error.strerror or first_line(error)}; check the path, its permissions and the disk")

    def invoke(self, context: click.Context) -> Any:
        from metal_decode.cli import console

        try:
            with console.reporting():
                return super().invoke(context)
        except Error as error:
            _fail(f"error: {error}")
        except MemoryError as error:
            _fail(f"error: out of memory ({first_line(error)}); use a smaller model, or fewer positions")
        except KeyboardInterrupt:
            _fail("Interrupted.", 130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="metal-decode")
def main() -> None:
    """Decode GGUF models on Apple MLX, and compare the speed with llama.cpp.

    MODEL is a file, a safetensors folder, owner/repo[:QUANT] on Hugging Face, a name in Ollama's store, or one of
    smollm2, smollm2-1.7b, openchat and openchat-shape.
    """
    # Being told to end cleans up as Ctrl-C does. A signal that nohup ignores stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)


for _command in (
    *(bench.bench, bench.compare, report.report),
    *(generate.generate, generate.chat, serve.serve, generate.tokenize),
    *(evaluate.verify, evaluate.perplexity),
    *(diagnostics.inspect, diagnostics.doctor, diagnostics.profile),
    models.models,
):
    main.add_command(_command)
