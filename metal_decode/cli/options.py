"""Arguments and options that several commands share."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import click

from metal_decode.cli import console, llama_flags
from metal_decode.cli.param_types import DRAFT, FILE, MODEL, TEMPLATE, VARIABLE
from metal_decode.errors import InputError
from metal_decode.kernels import CACHE_TYPES, NAMES
from metal_decode.utils.integers import parse_ranges

if TYPE_CHECKING:
    from metal_decode.formats.checkpoint import Checkpoint
    from metal_decode.runtime.sampling import Sampling
    from metal_decode.serving.session import Session

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Command(click.Command):
    """A command that also takes llama.cpp's flags, and warns when a single-value option is repeated."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = args if ctx.resilient_parsing else llama_flags.translate(self, args)
        remaining = super().parse_args(ctx, list(args))  # Parsing consumes the list.
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            takes_one_value = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if count > 1 and takes_one_value and not ctx.resilient_parsing:
                console.warn(f"{option.opts[0]} is given {count} times, and only the last counts.")
        return remaining


def is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT


def warn_if_given(names: Sequence[str], reason: str) -> None:
    """Warn of each of these options that is on the command line. A value from the environment gets no warning."""
    ctx = click.get_current_context()
    for option in ctx.command.params:
        if option.name in names and ctx.get_parameter_source(option.name) == click.core.ParameterSource.COMMANDLINE:
            console.warn(f"{option.opts[0]} has no effect {reason}.")


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def repeatable(*names: str, help: str, **attrs: Any) -> Decorator:
    return click.option(*names, multiple=True, help=f"{help} May be repeated.", **attrs)


def _parse_sweep(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[int, ...]:
    text = ",".join(values)
    if re.search(r"\b0\d", text):
        raise click.BadParameter("a comma separates the numbers of a list, so write 1000 and not 1,000")
    try:
        return tuple(dict.fromkeys(parse_ranges(text))) if values else ()
    except ValueError:
        raise click.BadParameter("give up to 1000 whole numbers, as in 0,512,2048 or 0-2048+512 or 1-8*2") from None


def sweep(*names: str, default: int | None, help: str) -> Decorator:
    defaults = [] if default is None else [str(default)]
    return click.option(*names, metavar="N,...", default=defaults, multiple=True, callback=_parse_sweep, help=help)


flag = partial(click.option, is_flag=True)
path = partial(click.option, type=FILE)

force = flag("--force", help="Replace an existing output file.")
title = click.option("--title", metavar="TEXT", help="Give the report or the chart this title.")
model = click.argument("model", type=MODEL)
optional_model = click.argument("model", type=MODEL, required=False)
as_json = flag("--json", "as_json", help="Print one JSON document, and nothing else, on stdout.")
tokenizer = path("--tokenizer", help="Use this tokenizer for a llama2.c checkpoint (default: tokenizer.bin beside it).")
kernel_set = click.option("--kernels", type=click.Choice(NAMES), default="auto", help="Use this kernel set (backend).")
threads = click.option("-t", "--threads", type=int, help="Use this many CPU threads (default: one per core).")
cache_type = click.option(
    "--cache-type",
    type=click.Choice(CACHE_TYPES),
    default="f16",
    help="Keep the KV cache in this type. q8_0 takes 53% of the memory of f16.",
)
engine = together(kernel_set, cache_type, threads)
context_size = click.option(
    "-c",
    "--ctx-size",
    type=click.IntRange(min=0),
    default=0,
    help="Limit the context to this many tokens (0: the model's).",
)
draft = together(
    click.option(
        "--draft",
        default="auto",
        type=DRAFT,
        metavar="auto|off|lookup|mtp|MODEL",
        help="Speculate with lookup, or also with the model's MTP block, a draft model or Gemma 4's assistant. "
        "On batch-invariant kernels, that changes no token. "
        "auto uses lookup and any MTP block, where they are faster.",
    ),
    click.option(
        "--draft-length",
        type=click.IntRange(1, 7),
        metavar="N",
        help="Draft N tokens for every pass. A draft model or head then drafts without lookup (default: adaptive).",
    ),
)
template = together(
    click.option("--template", type=TEMPLATE, help="Use this chat template: a Jinja file, or a name such as chatml."),
    repeatable("--template-var", type=VARIABLE, help="Set a chat template variable, such as enable_thinking=false."),
    flag("--parse-special", help="Parse control tokens in the text of chat messages and tools."),
    click.option(
        "--reasoning-budget",
        type=click.IntRange(min=-1),
        callback=lambda context, option, value: None if value == -1 else value,
        metavar="N",
        help="End the model's reasoning after N tokens (default: no limit).",
    ),
)
sampling = together(
    click.option(
        "--sampling",
        type=click.Choice(["model"]),
        help="Start from the sampling settings that the model's file advises, in place of greedy decoding.",
    ),
    click.option("--temp", default=0.0, help="Sample at this temperature; 0 means greedy decoding."),
    click.option("--top-k", default=0, help="Sample from only this many of the likeliest tokens; 0 means no limit."),
    click.option("--top-p", default=1.0, help="Sample from the likeliest tokens whose probabilities add up to this."),
    click.option("--min-p", default=0.0, help="Drop tokens less likely than this fraction of the likeliest one."),
    click.option("--seed", type=int, help="Seed the sampler, for repeatable output (default: a random seed)."),
    click.option("--repeat-penalty", default=1.0, help="Scale down the logits of the last 64 tokens by this factor."),
    click.option("--presence-penalty", default=0.0, help="Subtract this once from the logits of the last 64 tokens."),
    click.option(
        "--frequency-penalty", default=0.0, help="Subtract this from a token's logit per use in the last 64 tokens."
    ),
)


def distributed(command: Callable[..., None]) -> Callable[..., None]:
    """Add --distributed. The command runs only on rank 0, and gets a `cluster` that is None without the flag."""

    @flag("--distributed", help="Split the layers over the ranks that mlx.launch starts (pipeline parallelism).")
    @wraps(command)
    def run(distributed: bool, **params: Any) -> None:
        if distributed:
            from metal_decode.cli.distributed import run

            run(command, params)
        command(cluster=None, **params)

    return run


def require_stdin() -> None:
    """Refuse to read the text from mlx.launch's pipe, which never ends. On another host it looks like a terminal."""
    if click.get_current_context().params.get("distributed") and not os.path.isfile(0):  # noqa: PTH113 (0 is stdin)
        raise InputError("mlx.launch never ends what is piped in; give the text as an argument, or -f a file")


def make_sampling(params: dict[str, Any], checkpoint: "Checkpoint | None" = None) -> "Sampling":
    """With `--sampling model`, the checkpoint's advice fills in the options that were not given."""
    from metal_decode.runtime.sampling import Sampling, advised

    values = {field.name: params[field.name] for field in fields(Sampling)}
    if checkpoint and params["sampling"]:
        return replace(advised(checkpoint), **{name: value for name, value in values.items() if is_given(name)})
    return Sampling(**values)


def load_session(model: str, params: dict[str, Any]) -> "Session":
    from metal_decode.serving.session import Session

    names = "kernels", "threads", "tokenizer", "draft", "template", "cluster", "ctx_size", "cache_type", "draft_length"
    return Session(model, **{name: params[name] for name in names})
