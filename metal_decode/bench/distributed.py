"""What an arm gains when its model is split over ranks."""

from collections.abc import Sequence
from dataclasses import replace

from metal_decode.distributed import PipelineEngine
from metal_decode.distributed.model import PassTimes
from metal_decode.results.record import OURS, Arm, Rank, SplitStep

SOURCE = (
    "the sum over the ranks of the cpu kernels' own clock, or else of each evaluation's whole time; an upper bound. "
    "Orchestration is the rest of the step, with the time on the wire"
)


def with_ranks(arm: Arm, loaded: PipelineEngine, passes: Sequence[PassTimes]) -> Arm:
    """`passes` are those of the arm's steps."""
    each = zip(loaded.cluster.layers, loaded.stages, loaded.peaks_bytes(), strict=True)
    ranks = [
        Rank(
            layers=len(layers),
            kernels=stage.kernels,
            detail=stage.detail,
            threads=stage.threads,
            peak_memory_bytes=peak_bytes,
            device_ns=[times.device_ns[rank] for times in passes],
        )
        for rank, (layers, stage, peak_bytes) in enumerate(each)
    ]
    totals_ns = [sum(times.device_ns) for times in passes]
    return replace(
        arm,
        label=f"{OURS} on {len(ranks)} ranks",
        ranks=ranks,
        wire_ns=[times.wire_ns for times in passes],
        split_steps=[SplitStep(step.total_ns - ns, ns) for step, ns in zip(arm.steps, totals_ns, strict=True)],
        device_time_source=SOURCE if passes else None,
        gpu_counter_ms=None,
        peak_memory_bytes=max(rank.peak_memory_bytes for rank in ranks),
    )
