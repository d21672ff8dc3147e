"""Times our own engine: decode steps in the sync and pipelined modes, and prefill, at each KV cache depth."""

import gc
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from metal_decode import engine
from metal_decode.bench import accuracy, distributed, macos, turns
from metal_decode.bench.speculative import ours
from metal_decode.bench.workload import PIPELINE_DEPTH, Measurement, RandomTokens, Workload
from metal_decode.distributed import Cluster, PipelineEngine
from metal_decode.distributed.model import PassTimes
from metal_decode.engine import memory
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.tensor_map import cache_bytes
from metal_decode.kernels import apple, gpu_timestamps
from metal_decode.model import COMPILED_TOKENS
from metal_decode.results.record import OURS, Arm, Mode, SplitStep
from metal_decode.runtime import decode_loop
from metal_decode.runtime.sampling import greedy
from metal_decode.runtime.timer import StepTimer
from metal_decode.utils import progress
from metal_decode.utils.diagnostics import Check, Step

_WARM_UP_STEPS = 2
_BLAS_SPIN_S = 0.2  # After the self-test's last matmul, NumPy's BLAS threads spin for about half this long.

# The values of `Arm.device_time_source`.
_TIMESTAMPS = "the GPU's own timestamps, in a separate, serial run with one command buffer per step"
_SERIAL_WAIT = (
    "the wait for the GPU in a separate, serial run with one command buffer per step. This is an upper bound, "
    "because it includes the latency of the commit. The GPU's own timestamps were not used, because {}"
)
_KERNEL_TIMER = (
    "wall time inside the cpu kernels, by their own clock. This is an upper bound on arithmetic, because it includes "
    "hand-offs between threads. Orchestration is the rest of the step"
)
_HOST_CLOCK = "the step's time minus the calling thread's CPU time. This is a lower bound, because the two overlap"


def run_self_test(loaded: engine.Engine, widths: Sequence[int] = ()) -> list[Check]:
    """Run the self-test that precedes any timing, and let the machine settle."""
    with progress.task("Checking the kernels against reference", 1):
        checks = loaded.self_test(widths)
    mx.clear_cache()
    time.sleep(_BLAS_SPIN_S)
    return checks


def measure(checkpoint: Checkpoint, workload: Workload, cluster: Cluster | None = None) -> Measurement:
    return deque(measure_by_arm(checkpoint, workload, cluster), maxlen=1)[0][0]


def measure_by_arm(
    checkpoint: Checkpoint, workload: Workload, cluster: Cluster | None = None
) -> Iterator[tuple[Measurement, bool]]:
    """Yield the measurement so far after each arm, and whether it is complete."""
    workload.require_fit(checkpoint)
    prompt_set = workload.prompt_set
    gc.collect()  # Free the previous workload's model.
    mx.clear_cache()
    memory.reset_peak()
    loaded = (cluster or engine).load(
        checkpoint, workload.kernels, workload.threads, workload.max_positions, cache_type=workload.cache_type
    )
    draft_widths = range(2, COMPILED_TOKENS + 1) if prompt_set else ()
    checks = run_self_test(loaded, [*workload.widths, *draft_widths])
    arms: list[Arm] = []
    for arm in _DepthBenchmark(loaded, workload).arms() if workload.modes else ():
        arms.append(arm)
        yield Measurement([replace(done, checks=checks) for done in arms], [*loaded.notices]), False
    speculative_arms, notices = ours.measure(loaded, prompt_set, base_arm(loaded)) if prompt_set else ([], [])
    if isinstance(loaded, PipelineEngine):
        speculative_arms = [distributed.with_ranks(arm, loaded, ()) for arm in speculative_arms]

    def single_steps(tokens: Sequence[int]) -> Iterator[np.ndarray]:
        return (row for (row,) in decode_loop.sync_steps(loaded.model, loaded.model.sequence(), tokens))

    arms = accuracy.with_kl([*arms, *speculative_arms], workload.reference_logits, single_steps)
    yield Measurement([replace(arm, checks=checks) for arm in arms], [*loaded.notices, *notices]), True


def base_arm(loaded: engine.Engine) -> Arm:
    """Return an arm that describes the engine, with no workload or samples yet."""
    kernels = loaded.kernels
    return Arm(
        engine=OURS,
        mode="sync",
        device=kernels.device,
        kernels=kernels.name,
        threads=kernels.threads,
        n_gen=0,
        depth=0,
        samples_ns=[],
        label=OURS,
        detail=loaded.detail,
        cache_type=kernels.cache_type.name,
    )


class _DepthBenchmark:
    """Times the arms at each depth in turn. One KV cache grows from depth to depth, and each repetition rewinds it."""

    def __init__(self, loaded: engine.Engine, workload: Workload) -> None:
        self._engine, self._workload, self._depth = loaded, workload, 0
        self._model, self._kernels = loaded.model, loaded.kernels
        self._tokens = RandomTokens(loaded.checkpoint)
        self._sequence = loaded.model.sequence()
        self._passes: dict[tuple[Mode, int], list[PassTimes]] = defaultdict(list)  # Only with --distributed.

    def arms(self) -> Iterator[Arm]:
        for depth in sorted(self._workload.depths):
            self._fill_to(depth)
            yield from self._arms_at_depth()

    def _fill_to(self, depth: int) -> None:
        """Keep the tokens that the last timing left in the cache, unless they go past the new depth."""
        sequence = self._sequence
        if sequence.length > depth:
            sequence.rewind(self._depth)
        is_growing = sequence.capacity > 0
        sequence.reserve(self._workload.positions(depth))
        if is_growing:  # Copy one layer at a time, and leave the copies out of the peak.
            for state in sequence.states:
                mx.eval(state.arrays)
                mx.clear_cache()
            memory.reset_peak()
        mx.reset_peak_memory()  # Autotuning and the self-test do not count.
        if missing := depth - sequence.length:
            with progress.task(f"Filling the cache to depth {depth}", 1):
                decode_loop.prefill(self._model, sequence, self._tokens.take(missing))
        if depth:
            sequence.snapshot()
        self._depth = depth
        self._passes.clear()

    def _arms_at_depth(self) -> Iterator[Arm]:
        workload = self._workload
        arms = [arm for mode in workload.modes if workload.n_gen for arm in self._arms(mode)]
        on_gpu = self._kernels.device == "gpu" and not isinstance(self._engine, PipelineEngine)
        serial = {width: self._serial_pass(width) for width in {arm.width for arm in arms} if on_gpu}
        arms = arms or [replace(base_arm(self._engine), depth=self._depth)]  # With -n 0, only a prefill is timed.
        if workload.n_prompt:
            with progress.task(f"Timing prefill, depth {self._depth}", 1):
                samples = workload.prefill_samples(self._depth, self._prefill_ns)
            arms[0] = replace(arms[0], n_prompt=workload.n_prompt, prefill_samples_ns=samples)
        if isinstance(self._engine, PipelineEngine):
            yield from (distributed.with_ranks(arm, self._engine, self._passes[arm.mode, arm.width]) for arm in arms)
            return
        peak_memory_bytes = memory.peak_bytes(self._kernels.device)
        for arm in arms:
            if arm.steps:
                splits, source = serial[arm.width] if on_gpu else _split_on_cpu(arm.steps)
                arm = replace(arm, split_steps=splits, device_time_source=source)
            yield replace(arm, peak_memory_bytes=peak_memory_bytes)

    def _arms(self, mode: Mode) -> list[Arm]:
        """Time one arm for each width. The widths take turns, so that drift affects them alike."""
        workload = self._workload
        run, widths = (self._sync, workload.widths) if mode == "sync" else (self._pipelined, (1,))
        repetitions: dict[int, list[list[Step]]] = {width: [] for width in widths}
        warm_ups: list[list[Step]] = []

        def warm_up_at(width: int) -> None:
            warm_ups.append(run(self._warm_up_tokens(width), width))

        with progress.task(
            f"Timing {'' if mode == 'sync' else mode + ' '}decoding, depth {self._depth}", workload.repetitions
        ) as advance:
            counter_before_ns = self._gpu_counter_ns()
            for width in widths:
                warm_up_at(width)
            for number in range(workload.repetitions):
                for width in widths[:: -1 if number % 2 else 1]:
                    turns.wait(partial(warm_up_at, width))
                    repetitions[width].append(steps := run(workload.tokens(width), width))
                    if isinstance(self._engine, PipelineEngine):
                        self._passes[mode, width] += self._engine.model.recent_pass_times(len(steps))
                advance(1)
        counted_ns = (self._gpu_counter_ns() or 0) - (counter_before_ns or 0)
        # The counter also covers the warm-up: reading it afterwards would idle the GPU just before the timed steps.
        priming_steps = (len(warm_ups) + workload.repetitions) * PIPELINE_DEPTH if mode == "pipelined" else 0
        steps_run = priming_steps + sum(map(len, [*warm_ups, *repetitions[widths[0]]]))
        readable = counter_before_ns is not None and counted_ns > 0 and len(widths) == 1
        counter_ms = counted_ns / steps_run / 1e6 if readable else None
        return [replace(self._arm(mode, width, repetitions[width]), gpu_counter_ms=counter_ms) for width in widths]

    def _arm(self, mode: Mode, width: int, repetitions: Sequence[Sequence[Step]]) -> Arm:
        kernels, tokens = self._kernels, self._workload.tokens(width)
        middle = self._depth + (tokens + 1) // 2
        return replace(
            base_arm(self._engine),
            mode=mode,
            n_gen=tokens,
            depth=self._depth,
            samples_ns=[sum(step.total_ns for step in steps) for steps in repetitions],
            width=width,
            steps=[step for steps in repetitions for step in steps],
            streamed_bytes_per_token=self._engine.streamed_bytes_per_token,
            kv_bytes_per_token=cache_bytes(
                self._engine.checkpoint.tensor_map, middle, kernels.cache_type.bytes_per_value
            ),
        )

    def _warm_up_tokens(self, width: int) -> int:
        return min(_WARM_UP_STEPS * width, self._workload.tokens(width))

    def _gpu_counter_ns(self) -> int | None:
        return macos.gpu_time_ns() if self._kernels.device == "gpu" else None

    def _sync(self, count: int, width: int) -> list[Step]:
        self._sequence.rewind(self._depth)
        return self._timed(self._tokens.take(count), width)

    def _timed(self, tokens: Sequence[int], width: int, on_built: Callable[[], None] | None = None) -> list[Step]:
        timer = StepTimer(self._kernels, on_built)
        deque(decode_loop.sync_steps(self._model, self._sequence, tokens, timer, width), maxlen=0)
        return timer.steps

    def _pipelined(self, count: int, width: int) -> list[Step]:
        """Time from one token's arrival to the arrival of the token `count` later, with a step always queued."""
        self._sequence.rewind(self._depth)
        logits = decode_loop.prefill(self._model, self._sequence, self._tokens.take(1))
        timer = StepTimer(self._kernels)
        n_steps = count + PIPELINE_DEPTH
        deque(decode_loop.pipelined_steps(self._model, self._sequence, logits, greedy, n_steps, timer), maxlen=0)
        return timer.steps[1:-1]  # The first has no step to wait for, and the last has none to queue.

    def _prefill_ns(self) -> int:
        turns.wait(partial(self._sync, 1, 1))
        self._sequence.rewind(self._depth)
        tokens = self._tokens.take(self._workload.n_prompt)
        start_ns = time.perf_counter_ns()
        decode_loop.prefill(self._model, self._sequence, tokens)
        return time.perf_counter_ns() - start_ns

    def _serial_pass(self, width: int) -> tuple[list[SplitStep], str]:
        """Separate orchestration from GPU time, by running each step as one command buffer.

        With MLX's usual command buffer limits, submitting a step blocks on the GPU. With one buffer it does not.
        """
        unavailable = gpu_timestamps.unavailable()
        timestamps = None if unavailable else gpu_timestamps.GpuTimestamps()
        steps, gpu_times_ns = [], []
        with progress.task("Timing the serial pass", 1), apple.one_command_buffer():
            self._sync(self._warm_up_tokens(width), width)
            self._sequence.rewind(self._depth)
            tokens = self._tokens.take(self._workload.tokens(width))
            for start in range(0, len(tokens), width):
                mx.synchronize()  # While the last command buffer holds the KV cache, an update would copy the cache.
                run = partial(self._timed, tokens[start : start + width], width)
                (step,), gpu_ns = timestamps.measure(run) if timestamps else (run(), None)
                steps.append(step)
                if gpu_ns is not None:
                    gpu_times_ns.append(gpu_ns)
        source = _TIMESTAMPS
        if len(gpu_times_ns) < len(steps):
            source = _SERIAL_WAIT.format(unavailable or "they did not cover every step whole")
            gpu_times_ns = [step.wait_ns for step in steps]
        return [SplitStep(s.build_ns + s.submit_ns, ns) for s, ns in zip(steps, gpu_times_ns, strict=True)], source


def _split_on_cpu(steps: Sequence[Step]) -> tuple[list[SplitStep], str]:
    """A kernel counts in the step in which it ends, so one step's part may be negative. The means are not affected."""
    splits = []
    for step in steps:
        device_ns = step.total_ns - step.host_cpu_ns if step.kernel_ns is None else step.kernel_ns
        splits.append(SplitStep(step.total_ns - device_ns, device_ns))
    return splits, _HOST_CLOCK if steps[0].kernel_ns is None else _KERNEL_TIMER
