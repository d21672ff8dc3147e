"""Runs `bench` (our engine alone) and `compare` (interleaved with peers), and builds their records."""

import pkgutil
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from metal_decode.bench import accuracy, decode, host
from metal_decode.bench.load_monitor import LoadMonitor
from metal_decode.bench.peers import PEERS, python_worker
from metal_decode.bench.peers.base import GPU_THREADS, PeerContext, PeerOptions, Runner
from metal_decode.bench.workload import Workload, model_facts, sweep_argv
from metal_decode.distributed import Cluster
from metal_decode.engine.memory import require_memory
from metal_decode.engine.select_kernels import select_kernels
from metal_decode.errors import InputError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache
from metal_decode.kernels.kv_cache import cache_type
from metal_decode.results.assess import assess
from metal_decode.results.record import Arm, Host, ModelFacts, Record
from metal_decode.utils import machine, progress
from metal_decode.utils.diagnostics import Notice

# Called after each runner's turn. It returns all its notices so far, or raises to discard the round.
_AfterTurn = Callable[[], list[Notice]]


def _facts(checkpoint: Checkpoint) -> ModelFacts:
    digest = cache.digest(checkpoint)
    _require_same_files(checkpoint)
    return model_facts(checkpoint, digest)


def _stamped(record: Record, verb: str, checkpoint: Checkpoint, argv: Sequence[str]) -> Record:
    created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return replace(record, created=created, command=["metal-decode", verb, checkpoint.portable_name, *argv])


def _require_same_files(checkpoint: Checkpoint) -> None:
    """Raise if a model file has changed, because the record holds the digest of the original."""
    for file in checkpoint.files:
        file.require_in_place()


def _unfinished(done: int, total: int, what: str) -> list[Notice]:
    return [Notice("incomplete", f"Only {done} of {total} {what} finished.")] if done < total else []


class BenchmarkRun:
    """A sweep over one model. The constructor validates every workload, and autotunes on a Mac, before any timing."""

    def __init__(self, checkpoint: Checkpoint, workloads: Sequence[Workload], cluster: Cluster | None = None) -> None:
        self._checkpoint, self._workloads, self._cluster = checkpoint, workloads, cluster
        self._our_threads, stage = [], cluster.parts[0] if cluster else None
        for workload in workloads:  # The kernel sets are not kept, because each owns threads.
            workload.require_fit(checkpoint)
            positions = workload.max_positions
            kernels = select_kernels(workload.kernels, checkpoint, workload.threads, positions, stage).kernels
            require_memory(stage or checkpoint, kernels, positions)
            self._our_threads.append(kernels.threads)
        self._device, self._kv_type = kernels.device, cache_type(kernels.cache_dtype)

    def bench(self) -> Iterator[Record]:
        """Yield the record so far after each arm. All but the last have an "incomplete" warning."""
        threads = [workload.threads or machine.cores() for workload in self._workloads]
        facts, host_facts = _facts(self._checkpoint), host.describe(self._device, *threads)
        monitor = LoadMonitor(max(threads) if self._device == "cpu" else 0)
        arms, notices = list[Arm](), list[Notice]()
        argv = [*sweep_argv(self._workloads), *(["--distributed"] if self._cluster else [])]
        # A kernel set that ignores -t runs only once. It gets the largest -t, so that it warns of ignoring it.
        by_threads = sorted(zip(self._workloads, self._our_threads, strict=True), key=lambda pair: pair[0].threads or 0)
        workloads = {replace(workload, threads=used): workload for workload, used in by_threads}.values()
        for number, workload in enumerate(workloads):
            for measured, is_complete in decode.measure_by_arm(self._checkpoint, workload, self._cluster):
                if is_complete:
                    monitor.sample()
                unfinished = _unfinished(number + is_complete, len(workloads), "settings of -t, -n and -p")
                warnings = [*notices, *measured.notices, *monitor.notices, *unfinished]
                record = assess(facts, host_facts, [*arms, *measured.arms], warnings)
                yield _stamped(record, "bench", self._checkpoint, argv)
            arms += measured.arms
            notices += measured.notices

    def compare(self, peers: Sequence[str], rounds: int, options: PeerOptions) -> Iterator[Record]:
        """Yield the record so far after each round. All but the last have an "incomplete" warning."""
        if rounds < 1:
            raise InputError(f"--rounds is {rounds}; it must be at least 1")
        checkpoint, on_gpu = self._checkpoint, self._device == "gpu"
        threads = [workload.threads or (GPU_THREADS if on_gpu else machine.cores()) for workload in self._workloads]
        argv = [*sweep_argv(self._workloads), *(arg for peer in peers for arg in ("--peer", peer))]
        argv += ["--rounds", str(rounds), *options.argv()]
        with tempfile.TemporaryDirectory() as folder:
            reference = None
            if any(PEERS[peer].gives_logits for peer in peers) and not checkpoint.synthetic:
                timed_tokens = max(workload.timed_tokens for workload in self._workloads) * rounds
                reference = accuracy.ReferenceLogits.of(checkpoint, timed_tokens, Path(folder))
            contexts = []
            for workload, peer_threads, our_threads in zip(self._workloads, threads, self._our_threads, strict=True):
                matched = replace(workload, threads=peer_threads, cache_type=self._kv_type, reference_logits=reference)
                contexts.append(PeerContext(checkpoint, matched, options, on_gpu, our_threads, rounds))
            runners = _runners(contexts, peers)
            facts, host_facts = _facts(checkpoint), host.describe(self._device, *threads)
            if reference:  # This is slow, so it waits until every peer has been found.
                reference.compute(checkpoint)
            monitor = LoadMonitor(0 if on_gpu else max(threads))

            def after_turn() -> list[Notice]:
                _require_same_files(checkpoint)
                monitor.sample()
                return monitor.notices

            for record in interleave(facts, host_facts, runners, rounds, after_turn):
                yield _stamped(record, "compare", checkpoint, argv)


def _runners(contexts: Sequence[PeerContext], peers: Sequence[str]) -> list[Runner]:
    """List our runner and then the peers' for each setting of the sweep, without duplicates."""
    factories = [pkgutil.resolve_name(f"metal_decode.bench.peers.{PEERS[peer].function}") for peer in peers]
    unique: dict[Hashable, Runner] = {}
    for context in contexts:
        for runner in (python_worker.ours(context), *chain(*(factory(context) for factory in factories))):
            unique.setdefault(runner.dedup_key, runner)
    return list(unique.values())


def interleave(
    model: ModelFacts, host_facts: Host, runners: Sequence[Runner], rounds: int, after_turn: _AfterTurn = list
) -> Iterator[Record]:
    """Run the runners one at a time, in an order that reverses each round so that steady drift cancels."""
    notices: list[Notice] = []
    arms: list[list[Arm]] = [[] for _ in runners]
    for number in range(rounds):
        for index in range(len(runners))[:: -1 if number % 2 else 1]:
            with progress.task(f"Round {number + 1} of {rounds}: {runners[index].name}", 1):
                measured = runners[index].run(number)
            host_notices = after_turn()
            new_arms = [replace(arm, rounds=[number] * len(arm.samples_ns)) for arm in measured.arms]
            arms[index] = _merge_rounds(arms[index], new_arms, runners[index].name) if number else new_arms
            notices += measured.notices
        unfinished = _unfinished(number + 1, rounds, "rounds")
        yield assess(model, host_facts, chain.from_iterable(arms), notices + host_notices + unfinished)


def _merge_rounds(earlier: Sequence[Arm], later: Sequence[Arm], name: str) -> list[Arm]:
    def setup(arm: Arm) -> tuple[object, ...]:
        work = arm.n_gen, arm.n_prompt
        return arm.title, arm.device, arm.kernels, arm.threads, arm.build, work, arm.other_file, arm.other_settings

    if list(map(setup, earlier)) != list(map(setup, later)):
        raise SetupError(f"{name} changed its set-up or tests between rounds; run again, with the same build and model")
    return [
        replace(
            a,
            samples_ns=a.samples_ns + b.samples_ns,
            prefill_samples_ns=a.prefill_samples_ns + b.prefill_samples_ns,
            rounds=a.rounds + b.rounds,
            answers=a.answers + b.answers,
            steps=a.steps + b.steps,
            split_steps=a.split_steps + b.split_steps,
            peak_memory_bytes=max(a.peak_memory_bytes or 0, b.peak_memory_bytes or 0) or None,
        )
        for a, b in zip(earlier, later, strict=True)
    ]
