"""The command line: parse, call, print. Commands import what they need when they run, so that help is instant."""

import os
import signal
import sys
from typing import Any, NoReturn

import click

from metal_decode.cli import benchmarks, diagnostics, generating
from metal_decode.errors import Error, first_line


def _interrupt(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        from metal_decode.cli import console

        try:
            with console.reporting():
                result = super().invoke(context)
                sys.stdout.flush()
                return result
        except Error as error:
            console.say(f"error: {error}")
            context.exit(1)
        except MemoryError as error:
            console.say(f"error: out of memory ({first_line(error)}); use a smaller model, or fewer positions")
            context.exit(1)
        except KeyboardInterrupt:
            console.say("Interrupted.")
            context.exit(130)
        except BrokenPipeError:  # The reader has what it wanted. Python's last flush must not complain either.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            context.exit(0)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="metal-decode")
def main() -> None:
    """Decode GGUF models on Apple MLX, and compare the speed with llama.cpp.

    MODEL is a file, owner/repo:QUANT on Hugging Face, or one of smollm2, openchat and openchat-shape.
    """
    # Being told to end cleans up as Ctrl-C does. A signal that nohup ignores stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)


for _command in (
    *(benchmarks.bench, benchmarks.compare, benchmarks.report),
    *(generating.generate, generating.tokenize),
    *(diagnostics.verify, diagnostics.inspect, diagnostics.doctor),
):
    main.add_command(_command)
