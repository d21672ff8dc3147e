"""Whole runs, each of which ends in a record: ours alone, or interleaved with peers."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import mlx.core as mx

from metal_decode import catalog, machine, progress
from metal_decode.bench import host, ours
from metal_decode.bench.peers import PEERS, in_python
from metal_decode.bench.peers.contender import GPU_THREADS, Contender, PeerOptions, Setting
from metal_decode.bench.workload import Workload, model_facts
from metal_decode.catalog import cache
from metal_decode.engine.choice import choose
from metal_decode.errors import InputError, SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.assess import assess
from metal_decode.results.record import Arm, Host, ModelFacts, Notice, Record


def _facts(checkpoint: Checkpoint) -> ModelFacts:
    """Shards get the digest of their digests, joined in order."""
    digests = [cache.sha256(path) for path in checkpoint.paths]
    return model_facts(checkpoint, hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0])


def _stamped(record: Record, verb: str, checkpoint: Checkpoint, options: Sequence[str]) -> Record:
    model = checkpoint.name if checkpoint.name in catalog.BUILT_IN else checkpoint.paths[0].name
    created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return replace(record, created=created, command=["metal-decode", verb, model, *options])


def bench(checkpoint: Checkpoint, workload: Workload) -> Record:
    watch = host.Watch()
    watch.look()
    measured = ours.measure(checkpoint, workload)
    mx.clear_cache()
    watch.look()
    device, threads = measured.arms[0].device, workload.threads or machine.cores()
    record = assess(_facts(checkpoint), host.describe(device, threads), measured.arms, measured.notices + watch.notices)
    return _stamped(record, "bench", checkpoint, workload.options())


def compare(
    checkpoint: Checkpoint, workload: Workload, peers: Sequence[str], rounds: int, options: PeerOptions
) -> Iterator[Record]:
    """Yield the record so far after each round. One that is not the last says so in a warning."""
    if rounds < 1:
        raise InputError(f"--rounds is {rounds}; it must be at least 1")
    workload.require_fit(checkpoint)
    # Choosing here lets a Mac run its one-time trial before the rounds, and tells the peers what to match.
    kernels = choose(workload.kernels, checkpoint, workload.threads).factory(checkpoint.config)
    on_gpu = kernels.device == "gpu"
    threads = workload.threads or (GPU_THREADS if on_gpu else machine.cores())
    matched = replace(workload, threads=threads, cache_type=ours.cache_type(kernels.cache_dtype))
    setting = Setting(checkpoint, matched, options, on_gpu)
    contenders = [
        in_python.ours(setting),
        *(each for peer in peers for each in PEERS[peer].contenders(setting)),
    ]
    words = [
        *workload.options(),
        *(word for peer in peers for word in ("--peer", peer)),
        "--rounds",
        str(rounds),
    ]
    words += ["--flash-attention"] * options.flash_attention + ["--require-pin"] * options.require_pin
    for record in interleave(_facts(checkpoint), host.describe(kernels.device, threads), contenders, rounds):
        yield _stamped(record, "compare", checkpoint, words)


def interleave(
    model: ModelFacts, machine_facts: Host, contenders: Sequence[Contender], rounds: int
) -> Iterator[Record]:
    """Run the contenders one at a time, in an order that reverses each round so that steady drift cancels."""
    watch, notices = host.Watch(), []
    arms: list[list[Arm]] = [[] for _ in contenders]
    for number in range(rounds):
        for index in range(len(contenders))[:: -1 if number % 2 else 1]:
            watch.look()
            with progress.task(f"Round {number + 1} of {rounds}: {contenders[index].name}", 1):
                measured = contenders[index].run()
            fresh = [replace(arm, rounds=[number] * len(arm.samples_ns)) for arm in measured.arms]
            arms[index] = _joined(arms[index], fresh, contenders[index].name) if number else fresh
            notices += measured.notices
        watch.look()
        cut_short = [Notice("incomplete", f"Only {number + 1} of {rounds} rounds finished.")] * (number + 1 < rounds)
        yield assess(model, machine_facts, _named_apart(arms), notices + watch.notices + cut_short)


def _joined(earlier: Sequence[Arm], later: Sequence[Arm], name: str) -> list[Arm]:
    def setup(arm: Arm) -> tuple[object, ...]:
        return arm.title, arm.device, arm.kernels, arm.threads, arm.build, arm.n_gen, arm.other_file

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
            steps=a.steps + b.steps,
            split_steps=a.split_steps + b.split_steps,
            peak_memory_bytes=max(a.peak_memory_bytes or 0, b.peak_memory_bytes or 0) or None,
        )
        for a, b in zip(earlier, later, strict=True)
    ]


def _named_apart(groups: Sequence[Sequence[Arm]]) -> Iterator[Arm]:
    """Two builds of one commit would otherwise share a label."""
    labels = [arms[0].label for arms in groups]
    for index, arms in enumerate(groups):
        twins = labels[:index].count(labels[index])
        yield from (replace(arm, label=f"{arm.label} #{twins + 1}") if twins else arm for arm in arms)
