"""Adds per-rank times and memory to the arm of a pipeline parallel model."""

from collections.abc import Sequence
from dataclasses import replace

from metal_decode.distributed import PipelineEngine
from metal_decode.distributed.model import PassTimes
from metal_decode.results.record import OURS, Arm, Rank, SplitStep

_DEVICE_TIME_SOURCE = (
    "the sum over all ranks of the time inside the cpu kernels or, with other kernels, of the whole evaluation. "
    "This is an upper bound. Orchestration is the rest of the step, network time included"
)


def with_ranks(arm: Arm, loaded: PipelineEngine, passes: Sequence[PassTimes]) -> Arm:
    """`passes` has one entry for each of the arm's steps."""
    stages = zip(loaded.cluster.layers, loaded.stages, loaded.peaks_bytes(), strict=True)
    ranks = [
        Rank(
            layers=len(layers),
            kernels=stage.kernels,
            detail=stage.detail,
            threads=stage.threads,
            peak_memory_bytes=peak_bytes,
            device_ns=[times.device_ns[rank] for times in passes],
        )
        for rank, (layers, stage, peak_bytes) in enumerate(stages)
    ]
    totals_ns = [sum(times.device_ns) for times in passes]
    return replace(
        arm,
        label=f"{OURS} on {len(ranks)} ranks",
        ranks=ranks,
        wire_ns=[times.wire_ns for times in passes],
        split_steps=[SplitStep(step.total_ns - ns, ns) for step, ns in zip(arm.steps, totals_ns, strict=True)],
        device_time_source=_DEVICE_TIME_SOURCE if passes else None,
        gpu_counter_ms=None,
        peak_memory_bytes=max(rank.peak_memory_bytes for rank in ranks),
    )
