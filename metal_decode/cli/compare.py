"""The compare command."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metal_decode.bench.peers import PEERS
from metal_decode.cli import options
from metal_decode.cli.bench import STEP_MODES, prepare_runs, sweep_option, workload_options
from metal_decode.cli.output_file import OutputFile
from metal_decode.cli.param_types import FILE, MODEL, Between
from metal_decode.cli.records import default_output, save_and_show
from metal_decode.errors import InputError
from metal_decode.results.record import OURS, Record

if TYPE_CHECKING:
    from metal_decode.bench.stopping import Schedule

_SERVED_MODES = ("chat", "agent")
_SERVER_OPTIONS = ("concurrency", "api_key", "server_models")
_PEER_OPTIONS = ("peers", "peer_python", "peer_args", "peer_model", "llama_bench", "require_pin", "flash_attention")


@click.command(add_help_option=False)
@options.engine
def _own_arguments(**params: Any) -> None:
    """The options that --peer-args may give to our own second arm."""


def _parse_peer_args(text: str | None, peers: Sequence[str]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return the words, and what they change in our own second arm's workload."""
    if text is None:
        return (), {}
    if list(peers) not in (["llama-bench"], [OURS]):
        raise click.UsageError(f"--peer-args needs exactly one peer, which is llama-bench or {OURS}")
    try:
        if not (words := tuple(shlex.split(text))):
            raise ValueError("it is empty")
        if peers[0] != OURS:
            return words, {}
        parsed = _own_arguments.make_context(OURS, list(words))
    except (ValueError, click.UsageError) as error:
        remedy = "give --kernels or -t" if peers[0] == OURS else "give llama-bench's options, in one pair of quotes"
        cause = error.format_message() if isinstance(error, click.UsageError) else str(error)
        raise InputError(f"--peer-args cannot be used ({cause.rstrip('.')}); {remedy}") from None
    given = click.core.ParameterSource.COMMANDLINE
    return words, {name: value for name, value in parsed.params.items() if parsed.get_parameter_source(name) == given}


@click.command(cls=options.Command)
@workload_options((*STEP_MODES, *_SERVED_MODES))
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
    help="Race our serve against this OpenAI-compatible server. In a command, {model}, {port} and {threads} are "
    "filled in.",
)
@sweep_option("--concurrency", default=1, help="Send a server this many requests at once.")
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
    help="Limit each engine's round (default: 3600), or a server's start and each request (600), in seconds.",
)
def compare(models: tuple[str, ...], modes: Any, output: Path | None, as_json: bool, **params: Any) -> None:
    """Benchmark against other engines, in interleaved rounds.

    By default, only the modes that match those engines (the peers) run. Options that take N,... sweep over a list.
    Use `--peer metal-decode` to see the measurement noise.

    With --server, the modes are chat (the default) and agent. Then -n is an answer's length (64), -r the requests of
    each stream in a round (3), and -p the length of the agent's shared start (2048).
    """
    from metal_decode.bench.stopping import Schedule

    limits = {"precision": params["precision"], "max_time_s": params["max_time"], "delay_s": params["delay"]}
    schedule = Schedule(rounds=params["rounds"], **limits)
    if schedule.is_open_ended and options.is_given("rounds"):
        raise click.UsageError("--precision and --max-time choose the number of rounds, so leave out --rounds")
    target = OutputFile(output, params["force"]) if output else None
    series = (_race_servers if params["servers"] else _race_peers)(models, modes, schedule, params)
    rounds = None if schedule.is_open_ended else schedule.rounds
    save_and_show(series, target or default_output(), rounds, must_save=bool(output), as_json=as_json)


def _race_peers(
    models: Sequence[str], modes: Sequence[str], schedule: "Schedule", params: dict[str, Any]
) -> list[Iterable[Record]]:
    from metal_decode import hub
    from metal_decode.bench.peers.base import PeerOptions

    if served := [mode for mode in modes if mode in _SERVED_MODES]:
        raise InputError(f"--mode {served[0]} times servers; add --server, or choose another mode")
    options.warn_if_given(_SERVER_OPTIONS, "without --server")
    races_files = params["peer_model"] and not options.is_given("peers")
    peers = [OURS] if races_files else list(dict.fromkeys(params["peers"]))
    if params["peer_python"] and OURS not in peers:
        raise click.UsageError(f"--peer-python needs --peer {OURS}")
    if params["peer_model"] and "speculative" in modes:
        raise InputError("--peer-model cannot be used with --mode speculative; leave one of them out")
    if schedule.is_open_ended and "speculative" in modes:  # Further rounds would only repeat the same prompts.
        raise InputError("--precision and --max-time cannot be used with --mode speculative; give more --prompts")
    peer_args, own_changes = _parse_peer_args(params["peer_args"], peers)
    if "threads" in own_changes and len(params["threads"]) > 1:
        raise InputError("-t in --peer-args cannot be paired with a list of thread counts; give compare a single -t")
    llama_options = {name: params[name] for name in ("llama_bench", "require_pin", "flash_attention")}
    if "llama-bench" not in peers:
        options.warn_if_given(list(llama_options), "without --peer llama-bench")
    if "speculative" in modes and (unable := [peer for peer in peers if not PEERS[peer].takes_prompts]):
        able = " or ".join(name for name, peer in PEERS.items() if peer.takes_prompts)
        raise InputError(f"{unable[0]} cannot take prompts, so it has no speculative mode; use --peer {able}")
    needed = set(modes)
    if needed != {"speculative"}:
        needed |= {PEERS[peer].mode for peer in peers}
        if params["widths"] != (1,):
            needed.add("sync")
    runs = prepare_runs(models, [mode for mode in STEP_MODES if mode in needed], params)
    peer_options = PeerOptions(
        timeout_s=params["timeout"] or PeerOptions.timeout_s,
        peer_python=params["peer_python"],
        peer_args=peer_args,
        own_changes=own_changes,
        peer_model=params["peer_model"] and hub.open_checkpoint(params["peer_model"], params["tokenizer"]),
        tokenizer=params["tokenizer"],
        **llama_options,
    )
    return [run.compare(peers, schedule, peer_options) for run in runs]


def _race_servers(
    models: Sequence[str], modes: Any, schedule: "Schedule", params: dict[str, Any]
) -> list[Iterable[Record]]:
    from metal_decode import hub
    from metal_decode.bench.servers import race, target
    from metal_decode.bench.servers.workload import Load

    if others := [*options.given_flags(_PEER_OPTIONS), *(f"--mode {mode}" for mode in modes if mode in STEP_MODES)]:
        raise InputError(f"{others[0]} cannot be used with --server; run them as two commands")
    if lists := options.given_flags([name for name in ("n_gen", "n_prompt", "threads") if len(params[name]) > 1]):
        raise InputError(f"with --server, {lists[0]} takes one number; run a command for each")
    modes = [mode for mode in _SERVED_MODES if mode in modes] or ["chat"]
    options.warn_if_given(["depths", "widths"], "with --server")
    options.warn_if_given(["n_prompt"] if "agent" not in modes else [], "in the chat mode")
    options.warn_if_given(["prompts"] if "chat" not in modes else [], "in the agent mode")
    sizes = {"n_gen": "max_tokens", "n_prompt": "shared_tokens"}
    given = {field: params[name][0] for name, field in sizes.items() if options.is_given(name)}
    given |= {"requests": params["repetitions"]} if options.is_given("repetitions") else {}
    race_options = race.RaceOptions(
        targets=target.parse(params["servers"], params["api_key"]),
        load=Load(modes=modes, concurrency=params["concurrency"], **given),
        threads=next(iter(params["threads"]), None),
        model_names=params["server_models"],
        timeout_s=params["timeout"] or race.TIMEOUT_S,
        **{name: params[name] for name in ("kernels", "drafts", "prompts")},
    )
    checkpoints = [hub.open_checkpoint(model, params["tokenizer"]) for model in models or (None,)]
    return [race.ServerRace(checkpoint, race_options).compare(schedule) for checkpoint in checkpoints]
