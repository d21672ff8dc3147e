"""What `compare` is asked to do, whether from the command line or from Python. It is checked before a model opens."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

import click

from metal_decode import hub
from metal_decode.bench.peers import PEERS
from metal_decode.bench.peers.base import PeerOptions
from metal_decode.bench.runner import BenchmarkRun
from metal_decode.bench.stopping import Schedule
from metal_decode.bench.sweep import Sweep
from metal_decode.errors import InputError
from metal_decode.kernels import CACHE_TYPES, NAMES
from metal_decode.results.record import OURS, Mode, Record, ServedMode

_SERVED_MODES: tuple[ServedMode, ...] = get_args(ServedMode)
_STEP_MODES: tuple[Mode, ...] = ("sync", "pipelined", "speculative")
_LLAMA_BENCH_OPTIONS = ("llama_bench", "require_pin", "flash_attention")
_SERVER_OPTIONS = ("concurrency", "api_key", "server_models")
_Model = str | os.PathLike[str]


class MissingPeerError(InputError):
    """An option is for a peer that was not chosen. The command line treats that as bad usage."""


@dataclass(frozen=True, kw_only=True)
class ComparePlan:
    """An empty list or None means the default, which may depend on the mode."""

    schedule: Schedule
    modes: Sequence[str] = ()
    n_gen: Sequence[int] = ()
    repetitions: int | None = None
    n_prompt: Sequence[int] = ()
    depths: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    threads: Sequence[int] = ()
    kernels: str = "auto"
    cache_type: str = "f16"
    drafts: tuple[_Model, ...] = ()
    prompts: Path | None = None
    tokenizer: Path | None = None
    timeout: float | None = None

    peers: Sequence[str] = ()
    peer_python: Path | None = None
    peer_args: str | None = None
    peer_model: _Model | None = None
    llama_bench: tuple[Path, ...] = ()
    require_pin: bool = False
    flash_attention: bool = False

    servers: Sequence[str] = ()
    concurrency: Sequence[int] = ()
    server_models: Sequence[str] = ()
    api_key: str | None = None

    def __post_init__(self) -> None:
        for kind, given, known in (("mode", self.modes, get_args(Mode)), ("peer", self.peers, PEERS)):
            if unknown := [name for name in given if name not in known]:
                raise InputError(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
        self._check_servers() if self.servers else self._check_peers()

    def _check_servers(self) -> None:
        names = ("peers", "peer_python", "peer_args", "peer_model", *_LLAMA_BENCH_OPTIONS)
        others = [f"--{name.replace('peers', 'peer').replace('_', '-')}" for name in names if getattr(self, name)]
        if others := [*others, *(f"--mode {mode}" for mode in self.modes if mode in _STEP_MODES)]:
            raise InputError(f"{others[0]} cannot be used with --server; run them as two commands")
        for option, values in {"-n": self.n_gen, "-p": self.n_prompt, "-t": self.threads}.items():
            if len(values) > 1:
                raise InputError(f"with --server, {option} takes one number; run a command for each")

    def _check_peers(self) -> None:
        if served := [mode for mode in self.modes if mode in _SERVED_MODES]:
            raise InputError(f"--mode {served[0]} times servers; add --server, or choose another mode")
        if self.peer_python and OURS not in self._peers:
            raise MissingPeerError(f"--peer-python needs --peer {OURS}; add that, or leave it out")
        if "threads" in self._parsed_peer_args()[1] and len(self.threads) > 1:
            raise InputError(
                "-t in --peer-args cannot be paired with a list of thread counts; give compare a single -t"
            )
        if "speculative" in self.modes:
            if self.peer_model:
                raise InputError("--peer-model cannot be used with --mode speculative; leave one of them out")
            if self.schedule.is_open_ended:  # Further rounds would only repeat the same prompts.
                raise InputError(
                    "--precision and --max-time cannot be used with --mode speculative; give more --prompts"
                )
            if unable := [peer for peer in self._peers if not PEERS[peer].takes_prompts]:
                able = " or ".join(name for name, peer in PEERS.items() if peer.takes_prompts)
                raise InputError(f"{unable[0]} cannot take prompts, so it has no speculative mode; use --peer {able}")

    @property
    def _peers(self) -> list[str]:
        return list(dict.fromkeys(self.peers)) or [OURS if self.peer_model else "llama-bench"]

    @property
    def _served_modes(self) -> list[ServedMode]:
        return [mode for mode in _SERVED_MODES if mode in self.modes] or ["chat"]

    def _parsed_peer_args(self) -> tuple[tuple[str, ...], dict[str, Any]]:
        """Return the words of --peer-args, and what they change in our own second arm's workload."""
        if self.peer_args is None:
            return (), {}
        if self._peers not in (["llama-bench"], [OURS]):
            raise MissingPeerError(f"--peer-args needs exactly one peer; give it with llama-bench or {OURS} alone")
        is_ours = self._peers == [OURS]
        own_options = [
            click.Option(["--kernels"], type=click.Choice(NAMES)),
            click.Option(["--cache-type"], type=click.Choice(CACHE_TYPES)),
            click.Option(["-t", "--threads"], type=int),
        ]
        try:
            if not (words := tuple(shlex.split(self.peer_args))):
                raise ValueError("it is empty")
            command = click.Command(OURS, params=cast(list[click.Parameter], own_options), add_help_option=False)
            parsed = command.make_context(OURS, list(words)).params if is_ours else {}
        except (ValueError, click.UsageError) as error:
            remedy = (
                "give --kernels, --cache-type or -t" if is_ours else "give llama-bench's options, in one pair of quotes"
            )
            cause = error.format_message() if isinstance(error, click.UsageError) else str(error)
            raise InputError(f"--peer-args cannot be used ({cause.rstrip('.')}); {remedy}") from None
        return words, {name: value for name, value in parsed.items() if value is not None}

    def _sweep(self) -> Sweep:
        """Add the modes that match the peers, unless only the speculative mode is asked for."""
        needed = set(self.modes)
        if needed != {"speculative"}:
            needed |= {PEERS[peer].mode for peer in self._peers} | ({"sync"} if set(self.widths) - {1} else set())
        return Sweep(
            modes=[mode for mode in _STEP_MODES if mode in needed],
            n_gen=self.n_gen or None,
            repetitions=self.repetitions,
            n_prompt=self.n_prompt or [0],
            depths=self.depths or (0,),
            widths=self.widths or (1,),
            threads=self.threads or [None],
            kernels=self.kernels,
            cache_type=self.cache_type,
            drafts=self.drafts,
            prompts=self.prompts,
        )

    def unused_options(self) -> dict[str, str]:
        """Map each field that is set but has no effect to the reason, as in "without --server"."""
        if self.servers:
            unused = dict.fromkeys(["depths", "widths"], "with --server")
            unused |= {} if "agent" in self._served_modes else {"n_prompt": "in the chat mode"}
            unused |= {} if "chat" in self._served_modes else {"prompts": "in the agent mode"}
        else:
            unused = self._sweep().unused_options() | dict.fromkeys(_SERVER_OPTIONS, "without --server")
            if "llama-bench" not in self._peers:
                unused |= dict.fromkeys(_LLAMA_BENCH_OPTIONS, "without --peer llama-bench")
        return {name: reason for name, reason in unused.items() if getattr(self, name)}

    def series(self, models: Sequence[hub.Spec]) -> list[Iterator[Record]]:
        """Check every model. Then return, for each, an iterator that runs it and yields its record after each round."""
        if self.servers:
            return self._server_series(models)
        sweep, (peer_args, own_changes) = self._sweep(), self._parsed_peer_args()
        checkpoints = [hub.open_checkpoint(model, self.tokenizer) for model in models]
        runs = [BenchmarkRun(checkpoint, sweep.workloads(checkpoint)) for checkpoint in checkpoints]
        options = PeerOptions(
            timeout_s=self.timeout or PeerOptions.timeout_s,
            peer_python=self.peer_python,
            peer_args=peer_args,
            own_changes=own_changes,
            peer_model=hub.open_checkpoint(self.peer_model, self.tokenizer) if self.peer_model else None,
            tokenizer=self.tokenizer,
            **{name: getattr(self, name) for name in _LLAMA_BENCH_OPTIONS},
        )
        return [run.compare(self._peers, self.schedule, options) for run in runs]

    def _server_series(self, models: Sequence[hub.Spec]) -> list[Iterator[Record]]:
        from metal_decode.bench.servers import race, target
        from metal_decode.bench.servers.workload import Load

        load = Load(modes=self._served_modes, concurrency=self.concurrency or (1,))
        sizes = {"max_tokens": self.n_gen, "shared_tokens": self.n_prompt if "agent" in load.modes else ()}
        given: dict[str, Any] = {name: values[0] for name, values in sizes.items() if values}
        given |= {} if self.repetitions is None else {"requests": self.repetitions}
        options = race.RaceOptions(
            targets=target.parse(self.servers, self.api_key),
            load=replace(load, **given),
            kernels=self.kernels,
            cache_type=self.cache_type,
            threads=next(iter(self.threads), None),
            drafts=self.drafts,
            prompts=self.prompts,
            model_names=self.server_models,
            timeout_s=self.timeout or race.TIMEOUT_S,
        )
        checkpoints = [hub.open_checkpoint(model, self.tokenizer) for model in models]
        return [race.ServerRace(checkpoint, options).compare(self.schedule) for checkpoint in checkpoints]
