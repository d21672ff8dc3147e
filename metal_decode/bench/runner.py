"""Whole runs, each of which ends in a record: ours alone, or interleaved with peers."""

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
from metal_decode.bench.workload import Workload, model_facts
from metal_decode.bench.workload import options as workload_options
from metal_decode.distributed import Cluster
from metal_decode.engine.memory import require_memory
from metal_decode.engine.select_kernels import select_kernels
from metal_decode.errors import InputError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache
from metal_decode.kernels.base import Kernels
from metal_decode.kernels.kv_cache import cache_type
from metal_decode.results.assess import assess
from metal_decode.results.record import Arm, Host, ModelFacts, Record
from metal_decode.utils import machine, progress
from metal_decode.utils.diagnostics import Notice


def _facts(checkpoint: Checkpoint) -> ModelFacts:
    digest = cache.digest(checkpoint)
    _require_same_files(checkpoint)
    return model_facts(checkpoint, digest)


def _stamped(record: Record, verb: str, checkpoint: Checkpoint, options: Sequence[str]) -> Record:
    created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    command = ["metal-decode", verb, checkpoint.spelling, *options]
    return replace(record, created=created, command=command)


def _require_same_files(checkpoint: Checkpoint) -> None:
    """The record has their digest."""
    for file in checkpoint.files:
        file.require_in_place()


def _unfinished(done: int, total: int, what: str) -> list[Notice]:
    return [Notice("incomplete", f"Only {done} of {total} {what} finished.")] if done < total else []


def _chosen(checkpoint: Checkpoint, workload: Workload, part: Checkpoint | None) -> Kernels:
    workload.require_fit(checkpoint)
    kernels = select_kernels(workload.kernels, checkpoint, workload.threads, workload.most_positions, part).kernels
    require_memory(part or checkpoint, kernels, workload.most_positions)
    return kernels


class BenchmarkRun:
    """A sweep over one model. Making it does all that can refuse it, and a Mac's trial, before anything is measured."""

    def __init__(self, checkpoint: Checkpoint, workloads: Sequence[Workload], cluster: Cluster | None = None) -> None:
        self._checkpoint, self._workloads, self._cluster = checkpoint, workloads, cluster
        self._our_threads = []
        for workload in workloads:  # No set is kept, since it has threads of its own.
            kernels = _chosen(checkpoint, workload, cluster.parts[0] if cluster else None)
            self._our_threads.append(kernels.threads)
        self._device, self._cache_type = kernels.device, cache_type(kernels.cache_dtype)

    def bench(self) -> Iterator[Record]:
        """Yield the record so far after each arm. One that is not the last says so in a warning."""
        threads = [workload.threads or machine.cores() for workload in self._workloads]
        facts, machine_facts = _facts(self._checkpoint), host.describe(self._device, *threads)
        watch, arms, notices = LoadMonitor(max(threads) if self._device == "cpu" else 0), list[Arm](), list[Notice]()
        words = [*workload_options(self._workloads), *(["--distributed"] if self._cluster else [])]
        # Kernels that ignore -t run once, with the count that gets them to say so.
        by_threads = sorted(zip(self._workloads, self._our_threads, strict=True), key=lambda each: each[0].threads or 0)
        workloads = {replace(workload, threads=own): workload for workload, own in by_threads}.values()
        for number, workload in enumerate(workloads):
            for measured, is_complete in decode.measuring(self._checkpoint, workload, self._cluster):
                if is_complete:
                    watch.sample()
                unfinished = _unfinished(number + is_complete, len(workloads), "settings of -t, -n and -p")
                noticed = [*notices, *measured.notices, *watch.notices, *unfinished]
                record = assess(facts, machine_facts, [*arms, *measured.arms], noticed)
                yield _stamped(record, "bench", self._checkpoint, words)
            arms += measured.arms
            notices += measured.notices

    def compare(self, peers: Sequence[str], rounds: int, options: PeerOptions) -> Iterator[Record]:
        """Yield the record so far after each round. One that is not the last says so in a warning."""
        if rounds < 1:
            raise InputError(f"--rounds is {rounds}; it must be at least 1")
        checkpoint, on_gpu = self._checkpoint, self._device == "gpu"
        threads = [each.threads or (GPU_THREADS if on_gpu else machine.cores()) for each in self._workloads]
        words = [*workload_options(self._workloads), *(word for peer in peers for word in ("--peer", peer))]
        words += ["--rounds", str(rounds), *options.words()]
        with tempfile.TemporaryDirectory() as folder:
            exact = None
            if any(PEERS[peer].gives_logits for peer in peers) and not checkpoint.synthetic:
                timed_tokens = max(each.timed_tokens for each in self._workloads) * rounds
                exact = accuracy.ReferenceLogits.of(checkpoint, timed_tokens, Path(folder))
            matched = (
                replace(each, threads=count, cache_type=self._cache_type, reference_logits=exact)
                for each, count in zip(self._workloads, threads, strict=True)
            )
            contexts = [
                PeerContext(checkpoint, each, options, on_gpu, own, rounds)
                for each, own in zip(matched, self._our_threads, strict=True)
            ]
            runners = _runners(contexts, peers)
            facts, machine_facts = _facts(checkpoint), host.describe(self._device, *threads)
            if exact:  # Only now that every peer has been found.
                exact.compute(checkpoint)
            watch = LoadMonitor(max(threads) * (not on_gpu))

            def after_turn() -> list[Notice]:
                _require_same_files(checkpoint)
                watch.sample()
                return watch.notices

            for record in interleave(facts, machine_facts, runners, rounds, after_turn):
                yield _stamped(record, "compare", checkpoint, words)


def _runners(contexts: Sequence[PeerContext], peers: Sequence[str]) -> list[Runner]:
    """The engines of one setting stand together."""
    found: dict[Hashable, Runner] = {}
    for context in contexts:
        for each in (python_worker.ours(context), *(each for peer in peers for each in PEERS[peer].runners(context))):
            found.setdefault(each.work, each)
    return list(found.values())


def interleave(
    model: ModelFacts,
    machine_facts: Host,
    runners: Sequence[Runner],
    rounds: int,
    after_turn: Callable[[], list[Notice]] = list,
) -> Iterator[Record]:
    """Run the contenders one at a time, in an order that reverses each round so that steady drift cancels.

    `after_turn` may void the round by raising, and gives all that it has noticed so far.
    """
    notices: list[Notice] = []
    arms: list[list[Arm]] = [[] for _ in runners]
    for number in range(rounds):
        for index in range(len(runners))[:: -1 if number % 2 else 1]:
            with progress.task(f"Round {number + 1} of {rounds}: {runners[index].name}", 1):
                measured = runners[index].run(number)
            noticed = after_turn()
            fresh = [replace(arm, rounds=[number] * len(arm.samples_ns)) for arm in measured.arms]
            arms[index] = _joined(arms[index], fresh, runners[index].name) if number else fresh
            notices += measured.notices
        cut_short = _unfinished(number + 1, rounds, "rounds")
        yield assess(model, machine_facts, chain.from_iterable(arms), notices + noticed + cut_short)


def _joined(earlier: Sequence[Arm], later: Sequence[Arm], name: str) -> list[Arm]:
    def setup(arm: Arm) -> tuple[object, ...]:
        work = arm.n_gen, arm.n_prompt
        return arm.title, arm.device, arm.kernels, arm.threads, arm.build, work, arm.other_file, arm.other_settings

    if list(map(setup, earlier)) != list(map(setup, later)):
        raise SetupError(
            f"{name} changed its set-up or its tests between rounds; leave its build and the model alone, and run again"
        )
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
