"""Races our `serve` against other servers, in interleaved rounds, and builds the record."""

import asyncio
import gc
import logging
import os
import re
import secrets
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import mlx.core as mx

from metal_decode import engine
from metal_decode.bench import decode
from metal_decode.bench.load_monitor import LoadMonitor
from metal_decode.bench.peers.base import GPU_THREADS, Runner
from metal_decode.bench.recording import HostWatch, facts_with_digest, stamped
from metal_decode.bench.rounds import interleave
from metal_decode.bench.servers import inspection
from metal_decode.bench.servers.client import ServerError
from metal_decode.bench.servers.launch import Launch, Running, running
from metal_decode.bench.servers.target import Target
from metal_decode.bench.servers.workload import Load, ServedWorkload
from metal_decode.bench.speculative import dataset
from metal_decode.bench.stopping import Schedule
from metal_decode.bench.workload import Measurement
from metal_decode.engine import memory
from metal_decode.engine.select_kernels import select_kernels
from metal_decode.errors import CheckError, InputError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.model import COMPILED_TOKENS
from metal_decode.results.record import OURS, Arm, Record, Reproducible, ServedMode
from metal_decode.utils import progress
from metal_decode.utils.diagnostics import Notice

_log = logging.getLogger(__name__)

_Setting = tuple[ServedMode, int]  # A mode and a concurrency.

TIMEOUT_S = 600.0
_DEFAULT_PARALLEL = 4  # The default of `serve --parallel`.


@dataclass(frozen=True, kw_only=True)
class RaceOptions:
    targets: Sequence[Target]
    load: Load
    kernels: str = "auto"
    cache_type: str = "f16"
    threads: int | None = None
    drafts: tuple[str | os.PathLike[str], ...] = ()
    prompts: Path | None = None
    model_names: Sequence[str] = ()
    timeout_s: float = TIMEOUT_S


class ServerRace:
    """The constructor validates the options against the model, before any server starts."""

    def __init__(self, checkpoint: Checkpoint, options: RaceOptions) -> None:
        with suppress(RuntimeError):  # It is raised if no loop runs.
            asyncio.get_running_loop()
            raise InputError("servers cannot be timed inside an event loop; call compare through asyncio.to_thread")
        self._checkpoint, self._options = checkpoint, options
        drafts, max_tokens = options.drafts or ("auto",), options.load.max_tokens
        self._prompt_set = dataset.prepare(checkpoint, options.prompts, drafts, max_tokens)
        self._workload = ServedWorkload(checkpoint, options.load, self._prompt_set)
        kernels = select_kernels(
            options.kernels, checkpoint, options.threads, self._workload.positions, cache_type=options.cache_type
        ).kernels
        memory.require_memory(checkpoint, kernels, self._workload.positions)
        self._device, self._is_batch_invariant = kernels.device, kernels.batch_invariant
        threads = (options.threads or GPU_THREADS) if kernels.device == "gpu" else kernels.threads
        names, timeout_s = options.model_names, options.timeout_s
        self._launch = Launch(
            model=checkpoint.paths[0].absolute(),
            threads=threads,
            cache_type=kernels.cache_type.name,
            timeout_s=timeout_s,
            model_names=names,
        )
        for target in options.targets if kernels.cache_type.is_quantized else ():
            if target.words and not re.search(r"\{cache_type\}|q8_0", " ".join(target.words)):
                _log.warning("%s is not given our q8_0 KV cache. Put {cache_type} in its command.", target.label)
        if not any(map(_may_answer, options.targets)):
            raise InputError(f"nothing listens at {options.targets[0].name}; start that server, or correct its URL")

    def compare(self, schedule: Schedule) -> Iterator[Record]:
        """Yield the record so far after each round."""
        checkpoint = self._checkpoint
        facts = facts_with_digest(checkpoint)
        watch = HostWatch([checkpoint], self._device, [self._launch.threads], samples_turns=False)
        runners, peer_arms, (our_arm, notices) = [], [], self._self_test()
        for target, arm in [*self._our_servers(our_arm), *((target, None) for target in self._options.targets)]:
            try:
                arm = self._inspect(target, arm, notices)
                runners.append(Runner(target.label, partial(self._run, target, arm, watch.monitor, {})))
                peer_arms += [] if arm.is_ours else [replace(arm, label=target.label)]
            except ServerError as error:
                notices.append(_failed(target, error, "before the first round"))
        watch.warn_early((replace(our_arm, mode="chat"), peer) for peer in peer_arms)
        for record in interleave(facts, runners, schedule, watch):
            record = replace(record, warnings=[*notices, *record.warnings])
            yield stamped(record, "compare", checkpoint, [*self._argv(), *schedule.argv()])

    def _self_test(self) -> tuple[Arm, list[Notice]]:
        """Check the kernels that `serve` will choose, at each width that batching and speculative decoding use."""
        options = self._options
        loaded = engine.load(
            self._checkpoint, options.kernels, options.threads, self._workload.positions, cache_type=options.cache_type
        )
        checks = decode.run_self_test(loaded, range(2, COMPILED_TOKENS + 1))
        arm, notices = replace(decode.base_arm(loaded), checks=checks), [*loaded.notices]
        del loaded
        gc.collect()
        mx.clear_cache()
        return arm, notices

    def _our_servers(self, arm: Arm) -> Iterator[tuple[Target, Arm]]:
        options, key = self._options, secrets.token_hex()
        parallel = max(_DEFAULT_PARALLEL, *options.load.concurrency)
        settings = ["serve", "{model}", "--port", "{port}", "--parallel", str(parallel), "--kernels", arm.kernels]
        settings += ["-t", str(options.threads)] if options.threads else []
        settings += ["--cache-type", options.cache_type] if options.cache_type != "f16" else []
        for drafter in self._prompt_set.drafters:
            draft = os.fsdecode(drafter.path) if drafter.path else drafter.name
            words = (sys.executable, "-P", "-m", "metal_decode", *settings, "--draft", draft)
            environment = {"METAL_DECODE_API_KEY": key}
            target = Target(name=OURS, words=words, environment=environment, key=key, secrets=(key,))
            command = [OURS, *settings, "--draft", drafter.name]
            yield target, replace(arm, draft=drafter.name, draft_sha256=drafter.sha256, command=command)

    def _inspect(self, target: Target, arm: Arm | None, notices: list[Notice]) -> Arm:
        """Start the server once without timing it, to learn its set-up and whether it repeats itself."""

        async def reproducibility(server: Running) -> tuple[Reproducible, ServerError | None]:
            async with server.client() as client:
                return await self._workload.reproducibility(client)

        if not arm:
            _log.info("Peer: %s", target.shown)
        with (
            progress.task(f"Checking {target.label}", 1),
            running(target, self._launch, inspection.VERBOSE_LOG) as server,
        ):
            arm = arm or asyncio.run(inspection.describe(target, server, self._launch))
            same_text, error = asyncio.run(reproducibility(server))
        if error:
            notices.append(_failed(target, error, "on concurrent requests, in the check of its greedy text"))
        if arm.is_ours and self._is_batch_invariant and False in vars(same_text).values():
            raise CheckError(
                "our server changed a greedy answer, so nothing is timed; report this with `doctor --json`"
            )
        return replace(arm, reproducible=same_text)

    def _run(
        self, target: Target, described: Arm, monitor: LoadMonitor, failures: dict[_Setting, str], number: int
    ) -> Measurement:
        """Time each setting that has not failed in any round. After a failure, the rest get a fresh process."""
        workload, notices = self._workload, []
        arms = {setting: workload.arm(described, *setting) for setting in workload.load.settings}
        pending = [setting for setting in arms if setting not in failures]

        async def measure(server: Running) -> None:
            async with server.client() as client:
                while pending:
                    arms[pending[0]] = await workload.measure(client, described, *pending[0], number)
                    del pending[0]

        while pending:
            server = None
            try:
                with running(target, self._launch) as server:
                    monitor.restart(server.child.pid if server.child else None)
                    asyncio.run(measure(server))
                    if server.child:  # A server that we did not start would count as another program.
                        monitor.sample()
            except ServerError as error:
                where = "the {} mode at concurrency {}".format(*pending[0]) if server else "its start"
                notices.append(_failed(target, error, f"in round {number + 1}, in {where}"))
                for _ in range(1 if server else len(pending)):
                    failures[pending.pop(0)] = target.describe(error)
        return Measurement([replace(arm, failure=failures.get(setting)) for setting, arm in arms.items()], notices)

    def _argv(self) -> list[str]:
        options, load = self._options, self._options.load
        repeated = {
            "--server": [target.shown for target in options.targets],
            "--server-model": options.model_names,
            "--mode": load.modes,
            "--draft": [drafter.name for drafter in self._prompt_set.drafters if options.drafts],
        }
        single = {
            "--concurrency": ",".join(map(str, load.concurrency)),
            "-n": load.max_tokens,
            "-r": load.requests,
            "-p": load.shared_tokens,
            "--prompts": self._prompt_set.file_name,
            "-t": options.threads,
            "--kernels": options.kernels,
            "--cache-type": None if options.cache_type == "f16" else options.cache_type,
            "--timeout": None if options.timeout_s == TIMEOUT_S else f"{options.timeout_s:g}",
        }
        argv = [word for option, values in repeated.items() for value in values for word in (option, value)]
        return argv + [word for option, value in single.items() if value for word in (option, str(value))]


def _may_answer(target: Target) -> bool:
    if not (url := target.url):
        return True
    with suppress(OSError), socket.create_connection((url.host, url.port or socket.getservbyname(url.scheme)), 10):
        return True
    return False


def _failed(target: Target, error: ServerError, when: str) -> Notice:
    """Describe a peer's failure. Our own server's failure ends the run, because nothing is left to compare with."""
    if target.name == OURS:
        raise SetupError(f"our own server failed: {target.describe(error)}") from None
    _log.info("%s failed %s, and the run goes on.", target.label, when)
    return Notice("peer_failed", f"{target.label} failed {when}: {target.describe(error)}.")
