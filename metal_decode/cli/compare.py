"""The compare command."""

from dataclasses import fields
from typing import Any

import click

from metal_decode.bench.peers import PEERS
from metal_decode.cli import options
from metal_decode.cli.bench import STEP_MODES, workload_options
from metal_decode.cli.param_types import FILE, MODEL, Between
from metal_decode.cli.records import RecordOutputs


@click.command(cls=options.Command)
@workload_options((*STEP_MODES, "chat", "agent"))
@options.repeatable(
    "--peer", "peers", type=click.Choice(list(PEERS)), default=["llama-bench"], help="Compare with this engine."
)
@options.path("--peer-python", help="Run --peer metal-decode from the install that has this Python interpreter.")
@click.option("--peer-args", metavar='"WORDS"', help="Give these arguments to llama-bench, or to --peer metal-decode.")
@click.option("--peer-model", type=MODEL, help="Run the peer, by default metal-decode, on this other file.")
@options.repeatable(
    "--server",
    "servers",
    metavar="COMMAND|URL",
    help="Race our serve against this OpenAI-compatible server. In a command, {model}, {port}, {threads} and "
    "{cache_type} are filled in.",
)
@options.sweep("--concurrency", default=1, help="Send a server this many requests at once.")
@options.repeatable("--server-model", "server_models", metavar="NAME", help="Ask a server for this one of its models.")
@click.option(
    "--api-key",
    envvar="METAL_DECODE_PEER_API_KEY",
    show_envvar=True,
    help="Send this key to each --server whose command or URL has none.",
)
@click.option(
    "--precision",
    type=Between(0, 1, min_open=True),
    help="Add rounds until every 95% interval is within this fraction of its speed-up, such as 0.03.",
)
@click.option("--max-time", type=Between(0, 1e6, min_open=True), help="Stop a model's rounds after this many seconds.")
@click.option("--delay", type=Between(0, 1e6), default=0.0, help="Wait this many seconds between engines, to cool.")
@click.option("--rounds", default=6, help="Run every engine this many times. An even number cancels drift.")
@options.repeatable("--llama-bench", type=FILE, help="Use this llama-bench binary.")
@options.flag("--require-pin", help="Refuse a llama-bench that was not built from the pinned commit.")
@options.flag("--flash-attention", help="Also time llama-bench with flash attention on.")
@click.option(
    "--timeout",
    type=Between(0, 1e6, min_open=True),
    default=3600.0,
    help="Limit each engine's round, in seconds. For a server, limit its start and each request, by default to 600.",
)
def compare(models: tuple[str, ...], **params: Any) -> None:
    """Benchmark against other engines, in interleaved rounds.

    By default, only the modes that match those engines (the peers) run. Options that take N,... sweep over a list.
    Use `--peer metal-decode` to see the measurement noise.

    With --server, the modes are chat (the default) and agent. Then -n is an answer's length (64), -r the requests of
    each stream in a round (3), and -p the length of the agent's shared start (2048).
    """
    from metal_decode.bench.plan import ComparePlan, MissingPeerError
    from metal_decode.bench.stopping import Schedule

    limits = {"precision": params["precision"], "max_time_s": params["max_time"], "delay_s": params["delay"]}
    schedule = Schedule(rounds=params["rounds"], **limits)
    if schedule.is_open_ended and options.is_given("rounds"):
        raise click.UsageError("--precision and --max-time choose the number of rounds, so leave out --rounds")
    names = (field.name for field in fields(ComparePlan) if field.name in params)
    try:
        plan = ComparePlan(schedule=schedule, **{name: params[name] for name in names if options.is_given(name)})
    except MissingPeerError as error:
        raise click.UsageError(str(error)) from None
    for name, reason in plan.unused_options().items():
        options.warn_if_given([name], reason)
    outputs = RecordOutputs(params)
    series = plan.series(models or [None])
    outputs.keep_a_record()
    outputs.run(series, None if schedule.is_open_ended else schedule.rounds)
