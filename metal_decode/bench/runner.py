"""Runs `bench` (our engine alone) and `compare` (interleaved with peers), and builds their records."""

import gc
import logging
import pkgutil
import shlex
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from metal_decode.bench import accuracy, decode, host
from metal_decode.bench.load_monitor import LoadMonitor
from metal_decode.bench.peers import PEERS, python_worker
from metal_decode.bench.peers.base import GPU_THREADS, PeerContext, PeerOptions, Runner
from metal_decode.bench.recording import HostWatch, facts_with_digest, stamped
from metal_decode.bench.rounds import figures_of, interleave, unfinished
from metal_decode.bench.stopping import Schedule
from metal_decode.bench.workload import MODES, Measurement, Workload, sweep_argv
from metal_decode.distributed import Cluster
from metal_decode.engine import memory
from metal_decode.engine.select_kernels import select_kernels
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.assess import assess
from metal_decode.results.record import OURS, Arm, Record
from metal_decode.utils import machine
from metal_decode.utils.diagnostics import Notice

_log = logging.getLogger(__name__)

# What a loaded engine may need beyond our estimate for our own: another layout of the weights, and its process.
_PEER_MEMORY_FACTOR, _PROCESS_BYTES = 1.5, 400 << 20
_BENCH_TIMEOUT_S = 1e6  # `bench` has no time limit.


class BenchmarkRun:
    """A sweep over one model. The constructor validates every workload, and autotunes on a Mac, before any timing."""

    def __init__(self, checkpoint: Checkpoint, workloads: Sequence[Workload], cluster: Cluster | None = None) -> None:
        self._checkpoint, self._workloads, self._cluster = checkpoint, workloads, cluster
        self._needed_bytes = 0
        self._our_threads, stage = [], cluster.parts[0] if cluster else None
        for workload in workloads:  # The kernel sets are not kept, because each owns threads.
            workload.require_fit(checkpoint)
            positions = workload.max_positions
            kernels = select_kernels(
                workload.kernels, checkpoint, workload.threads, positions, stage, workload.cache_type
            ).kernels
            memory.require_memory(stage or checkpoint, kernels, positions)
            self._our_threads.append(kernels.threads)
            self._needed_bytes = max(self._needed_bytes, memory.needed_bytes(stage or checkpoint, kernels, positions))
        self._device, self._kv_type = kernels.device, kernels.cache_type.name
        self._available_bytes = memory.available_bytes(kernels)

    @property
    def _threads(self) -> list[int]:
        return [workload.threads or machine.cores() for workload in self._workloads]

    @property
    def _distinct_workloads(self) -> list[Workload]:
        """A kernel set that ignores -t runs only once. It gets the largest -t, so that it warns of ignoring it."""
        by_threads = sorted(zip(self._workloads, self._our_threads, strict=True), key=lambda pair: pair[0].threads or 0)
        return list({replace(workload, threads=used): workload for workload, used in by_threads}.values())

    def bench(self) -> Iterator[Record]:
        """Time our engine in this process. Yield the record so far after each arm, and after each bandwidth probe."""
        checkpoint, workloads = self._checkpoint, self._distinct_workloads
        facts, host_facts = facts_with_digest(checkpoint), host.describe(self._device, *self._threads)
        monitor = LoadMonitor(max(self._threads) if self._device == "cpu" else 0)
        arms, notices = list[Arm](), list[Notice]()
        argv = [*sweep_argv(self._workloads, MODES), *(["--distributed"] if self._cluster else [])]

        def record(measured: Measurement, n_done: int) -> Record:
            left = unfinished(n_done, len(workloads), "settings of -t, -n and -p")
            warnings = [*notices, *measured.notices, *monitor.notices, *left]
            return stamped(assess(facts, host_facts, [*arms, *measured.arms], warnings), "bench", checkpoint, argv)

        for number, workload in enumerate(workloads):
            for measured, is_complete in decode.measure_by_arm(checkpoint, workload, self._cluster):
                if is_complete:
                    monitor.sample()
                so_far = record(measured, number + 1 if is_complete else number)
                if not is_complete:
                    _log.info("%s", figures_of(so_far.arms[-1]))
                yield so_far
            gc.collect()  # Free the model before the probe.
            host_facts = host.with_bandwidth_probe(host_facts, self._device, *self._threads)
            yield record(measured, number + 1)
            arms += measured.arms
            notices += measured.notices

    def bench_in_rounds(self, schedule: Schedule) -> Iterator[Record]:
        """Time our engine in a fresh process each round. Yield the record so far after each."""
        checkpoint, on_gpu = self._checkpoint, self._device == "gpu"
        options = PeerOptions(timeout_s=_BENCH_TIMEOUT_S)
        context = PeerContext(checkpoint, self._workloads[0], options, on_gpu, self._our_threads[0], schedule.rounds)
        runners = [python_worker.runner(OURS, "decode", replace(context, workload=w)) for w in self._distinct_workloads]
        watch = HostWatch([checkpoint], self._device, self._threads)
        for record in interleave(facts_with_digest(checkpoint), runners, schedule, watch):
            yield stamped(record, "bench", checkpoint, [*sweep_argv(self._workloads, MODES), *schedule.argv()])

    def compare(self, peers: Sequence[str], schedule: Schedule, options: PeerOptions) -> Iterator[Record]:
        """Yield the record so far after each round. All but the last have an "incomplete" warning."""
        checkpoint, on_gpu = self._checkpoint, self._device == "gpu"
        threads = [workload.threads or (GPU_THREADS if on_gpu else machine.cores()) for workload in self._workloads]
        argv = sweep_argv(self._workloads, {PEERS[peer].mode for peer in peers})
        argv += [arg for peer in peers for arg in ("--peer", peer)]
        argv += [*schedule.argv(), *options.argv()]
        peer_bytes = self._peer_needed_bytes(options)
        with tempfile.TemporaryDirectory() as folder:
            reference = None
            if any(PEERS[peer].gives_logits for peer in peers) and not (checkpoint.synthetic or options.peer_model):
                timed_tokens = max(workload.timed_tokens for workload in self._workloads) * schedule.rounds
                reference = accuracy.ReferenceLogits.of(checkpoint, timed_tokens, Path(folder))
            contexts = []
            for workload, peer_threads, our_threads in zip(self._workloads, threads, self._our_threads, strict=True):
                matched = replace(
                    workload, threads=peer_threads, peer_cache_type=self._kv_type, reference_logits=reference
                )
                context = PeerContext(checkpoint, matched, options, on_gpu, our_threads, schedule.rounds)
                contexts.append(replace(context, requested_threads=workload.threads))
            runners, short_turns = _runners(contexts, peers, schedule.is_open_ended), False
            if schedule.is_open_ended:
                short_turns = self._can_take_turns(runners, max(self._needed_bytes, peer_bytes))
                runners = runners if short_turns else _runners(contexts, peers, short_turns=False)
            facts = facts_with_digest(checkpoint)
            watch = HostWatch([checkpoint, *filter(None, [options.peer_model])], self._device, threads)
            watch.warn_early(self._foreseen_pairs(runners))
            if reference:  # This is slow, so it waits until every peer has been found.
                reference.compute(checkpoint)
            for record in interleave(facts, runners, schedule, watch, options.timeout_s if short_turns else None):
                yield stamped(record, "compare", checkpoint, argv)

    def _foreseen_pairs(self, runners: Sequence[Runner]) -> Iterator[tuple[Arm, Arm]]:
        """Pair each peer with the runner of ours before it, as arms that hold only what is known of their set-up."""
        ours = Arm(
            engine=OURS, mode="sync", device=self._device, kernels="", threads=0, n_gen=0, depth=0, samples_ns=[]
        )
        for runner in runners:
            arm = replace(ours, **{"cache_type": self._kv_type, "label": runner.name, **runner.marks, **runner.setup})
            if runner.is_peer:
                yield ours, replace(arm, threads=arm.threads or ours.threads)
            else:
                ours = arm

    def _peer_needed_bytes(self, options: PeerOptions) -> int:
        """Validate the peers' own file and settings as ours were, and return the memory that we would need for them."""
        if not (options.peer_model or options.own_changes):
            return self._needed_bytes
        workloads = [replace(workload, **options.own_changes) for workload in self._workloads]
        return BenchmarkRun(options.peer_model or self._checkpoint, workloads)._needed_bytes

    def _can_take_turns(self, runners: Sequence[Runner], engine_bytes: int) -> bool:
        if not any(runner.is_peer and runner.request for runner in runners):
            _log.info("The engines run one after another, because no peer here can take short turns.")
            return False
        needed = sum(1 for runner in runners if runner.request) * (_PEER_MEMORY_FACTOR * engine_bytes + _PROCESS_BYTES)
        if needed > (free := min(self._available_bytes, psutil.virtual_memory().available)):
            sizes = f"they may need {needed / 1e9:.1f} GB together, and {free / 1e9:.1f} GB is free"
            _log.info("The engines run one after another, and not in short turns: %s.", sizes)
        return needed <= free


def _runners(contexts: Sequence[PeerContext], peers: Sequence[str], short_turns: bool) -> list[Runner]:
    """List our runner and then the peers' for each setting of the sweep, without duplicates."""
    factories = [pkgutil.resolve_name(f"metal_decode.bench.peers.{PEERS[peer].function}") for peer in peers]
    options = contexts[0].options
    peer_model = facts_with_digest(options.peer_model) if options.peer_model else None
    marks = {"peer_args": shlex.join(options.peer_args) or None, "peer_model": peer_model}
    unique: dict[Hashable, Runner] = {}
    for context in contexts:
        theirs = replace(context, checkpoint=options.peer_model or context.checkpoint, short_turns=short_turns)
        peer_runners = (replace(r, is_peer=True, marks={**r.marks, **marks}) for f in factories for r in f(theirs))
        for runner in (python_worker.ours(context), *peer_runners):
            unique.setdefault(runner.dedup_key, runner)
    return list(unique.values())
