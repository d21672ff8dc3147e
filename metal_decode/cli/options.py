"""Arguments and options that several commands share."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from metal_decode import kernels
from metal_decode.cli import param_types, streams
from metal_decode.errors import InputError

if TYPE_CHECKING:
    from metal_decode.runtime.sampling import Sampling
    from metal_decode.serving.session import Session

_log = logging.getLogger(__name__)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Command(click.Command):
    """It warns where click would silently keep the last of an option's values."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        for option, count in Counter(self.make_parser(ctx).parse_args(given)[2]).items():
            if (
                count > 1
                and not ctx.resilient_parsing
                and isinstance(option, click.Option)
                and not (option.multiple or option.is_flag)
            ):
                _log.warning("%s is given %d times, and only the last counts.", option.opts[0], count)
        return rest


def is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT


def warn_if_given(names: Sequence[str], reason: str) -> None:
    for option in click.get_current_context().command.params:
        if option.name in names and is_given(option.name):
            _log.warning("%s has no effect %s.", option.opts[0], reason)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


force = click.option("--force", is_flag=True, help="Replace an existing output file.")
model = click.argument("model", type=param_types.MODEL)
optional_model = click.argument("model", type=param_types.MODEL, required=False)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
tokenizer = click.option(
    "--tokenizer", type=param_types.FILE, help="A llama2.c checkpoint's tokenizer (default: tokenizer.bin beside it)."
)
kernel_set = click.option("--kernels", type=click.Choice(kernels.NAMES), default="auto")
engine = together(
    kernel_set,
    click.option("-t", "--threads", type=int, help="CPU threads (default: one for each core)."),
)
draft = click.option(
    "--draft",
    default="auto",
    type=param_types.DRAFT,
    metavar="auto|off|lookup|MODEL",
    help="Speculate, which changes no token. MODEL drafts too.",
)
template = together(
    click.option(
        "--template",
        type=param_types.TEMPLATE,
        metavar="FILE|NAME",
        help="A Jinja chat template, or a format such as chatml, in place of the model's.",
    ),
    click.option(
        "--template-var",
        type=param_types.VARIABLE,
        multiple=True,
        help="A variable for the chat template, such as enable_thinking=false. Repeatable.",
    ),
    click.option("--parse-special", is_flag=True, help="Parse the control tokens that chat messages and tools spell."),
)
sampling = together(
    click.option("--temp", default=0.0, help="0 is greedy."),
    click.option("--top-k", default=0, help="0 is off."),
    click.option("--top-p", default=1.0),
    click.option("--min-p", default=0.0),
    click.option("--seed", type=int),
    click.option("--repeat-penalty", default=1.0, help="Divides the logit of each of the last 64 tokens."),
    click.option("--presence-penalty", default=0.0, help="Is taken from those logits once,"),
    click.option("--frequency-penalty", default=0.0, help="and this for each time that the token came."),
)


def distributed(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets a `cluster`, or None. Only rank 0 runs it."""

    @click.option("--distributed", is_flag=True, help="Split the model over the ranks that mlx.launch starts.")
    @wraps(command)
    def run(distributed: bool, **given: Any) -> None:
        if distributed:
            from metal_decode.cli.distributed import run

            run(command, given)
        command(cluster=None, **given)

    return run


def require_stdin() -> None:
    """Before it is taken for the text. On another host, the launcher's pipe looks like a terminal."""
    if click.get_current_context().params.get("distributed") and not streams.stdin_is_file():
        raise InputError("mlx.launch never ends what is piped in; give the text as an argument, or -f a file")


def sampling_of(given: dict[str, Any]) -> "Sampling":
    from metal_decode.runtime.sampling import Sampling

    return Sampling(**{field.name: given[field.name] for field in fields(Sampling)})


def session_of(model: str, given: dict[str, Any]) -> "Session":
    from metal_decode.serving.session import Session

    return Session(
        model, *(given[name] for name in ("kernels", "threads", "tokenizer", "draft", "template", "cluster"))
    )
