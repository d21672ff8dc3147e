"""Whole runs, each of which ends in a record: ours alone, or interleaved with peers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain

from metal_decode import machine, progress
from metal_decode.bench import host, ours
from metal_decode.bench.peers import PEERS, in_python
from metal_decode.bench.peers.contender import GPU_THREADS, Contender, PeerOptions, Setting
from metal_decode.bench.watch import Watch
from metal_decode.bench.workload import Workload, model_facts
from metal_decode.catalog import cache
from metal_decode.engine.choice import choose
from metal_decode.engine.memory import require_memory
from metal_decode.errors import InputError, SetupError
from metal_decode.findings import Notice
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.kernels.base import Kernels
from metal_decode.results.assess import assess
from metal_decode.results.record import Arm, Host, ModelFacts, Record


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


def _chosen(checkpoint: Checkpoint, workload: Workload) -> Kernels:
    """Everything that can refuse the run, and a Mac's one-time trial, before anything is measured."""
    workload.require_fit(checkpoint)
    kernels = choose(workload.kernels, checkpoint, workload.threads, workload.most_positions).kernels
    require_memory(checkpoint, kernels, workload.most_positions)
    return kernels


def bench(checkpoint: Checkpoint, workload: Workload) -> Record:
    device, threads = _chosen(checkpoint, workload).device, workload.threads or machine.cores()
    facts, machine_facts = _facts(checkpoint), host.describe(device, threads)
    watch = Watch(threads * (device == "cpu"))
    measured = ours.measure(checkpoint, workload)
    watch.look()
    record = assess(facts, machine_facts, measured.arms, measured.notices + watch.notices)
    return _stamped(record, "bench", checkpoint, workload.options())


def compare(
    checkpoint: Checkpoint, workload: Workload, peers: Sequence[str], rounds: int, options: PeerOptions
) -> Iterator[Record]:
    """Yield the record so far after each round. One that is not the last says so in a warning."""
    if rounds < 1:
        raise InputError(f"--rounds is {rounds}; it must be at least 1")
    kernels = _chosen(checkpoint, workload)
    on_gpu = kernels.device == "gpu"
    threads = workload.threads or (GPU_THREADS if on_gpu else machine.cores())
    matched = replace(workload, threads=threads, cache_type=ours.cache_type(kernels.cache_dtype))
    setting = Setting(checkpoint, matched, options, on_gpu, kernels.threads, rounds)
    contenders = [in_python.ours(setting), *(each for peer in peers for each in PEERS[peer].contenders(setting))]
    words = [*workload.options(), *(word for peer in peers for word in ("--peer", peer)), "--rounds", str(rounds)]
    facts, machine_facts = _facts(checkpoint), host.describe(kernels.device, threads)
    watch = Watch(threads * (not on_gpu))

    def after_turn() -> list[Notice]:
        _require_same_files(checkpoint)
        watch.look()
        return watch.notices

    for record in interleave(facts, machine_facts, contenders, rounds, after_turn):
        yield _stamped(record, "compare", checkpoint, [*words, *options.words()])


def interleave(
    model: ModelFacts,
    machine_facts: Host,
    contenders: Sequence[Contender],
    rounds: int,
    after_turn: Callable[[], list[Notice]] = list,
) -> Iterator[Record]:
    """Run the contenders one at a time, in an order that reverses each round so that steady drift cancels.

    `after_turn` may void the round by raising, and gives all that it has noticed so far.
    """
    notices: list[Notice] = []
    arms: list[list[Arm]] = [[] for _ in contenders]
    for number in range(rounds):
        for index in range(len(contenders))[:: -1 if number % 2 else 1]:
            with progress.task(f"Round {number + 1} of {rounds}: {contenders[index].name}", 1):
                measured = contenders[index].run(number)
            noticed = after_turn()
            fresh = [replace(arm, rounds=[number] * len(arm.samples_ns)) for arm in measured.arms]
            arms[index] = _joined(arms[index], fresh, contenders[index].name) if number else fresh
            notices += measured.notices
        cut_short = [Notice("incomplete", f"Only {number + 1} of {rounds} rounds finished.")] * (number + 1 < rounds)
        yield assess(model, machine_facts, chain.from_iterable(arms), notices + noticed + cut_short)


def _joined(earlier: Sequence[Arm], later: Sequence[Arm], name: str) -> list[Arm]:
    def setup(arm: Arm) -> tuple[object, ...]:
        return arm.title, arm.device, arm.kernels, arm.threads, arm.build, arm.n_gen, arm.other_file, arm.other_settings

    if list(map(setup, earlier)) != list(map(setup, later)):
        raise SetupError(
            f"{name} changed its set-up between rounds; leave its build and the model alone, and run again"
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
