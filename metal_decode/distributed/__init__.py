"""Pipeline parallelism: layers split over the ranks of `mx.distributed`. Rank 0 runs the command; workers serve it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from metal_decode import engine
from metal_decode.distributed import handshake, partition
from metal_decode.distributed.model import PipelineModel, WorkerGroup
from metal_decode.distributed.stage import StageInfo
from metal_decode.distributed.transport import Transport
from metal_decode.engine import memory
from metal_decode.errors import SetupError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.formats.layers import DeltaNetSpec
from metal_decode.kernels.cpu import ISA_VARIABLE
from metal_decode.utils import progress
from metal_decode.utils.diagnostics import Check, Notice


@dataclass(frozen=True, kw_only=True)
class PipelineEngine(engine.Engine):
    model: PipelineModel
    cluster: "Cluster"
    stages: list[StageInfo]

    @property
    def stage_memory(self) -> list[tuple[Checkpoint, int]]:
        """Each rank's memory, adjusted because the caller estimates every rank's needs with rank 0's kernels."""
        ranks = zip(self.cluster.parts, self.cluster.memory_bytes, self.stages, strict=True)
        return [
            (part, available - stage.needed_bytes + memory.needed_bytes(part, self.kernels, 0))
            for part, available, stage in ranks
        ]

    @property
    def description(self) -> str:
        ranks = (
            f"rank {rank} has layers {layers.start} to {layers.stop - 1} on {stage.kernels}"
            for rank, (layers, stage) in enumerate(zip(self.cluster.layers, self.stages, strict=True))
        )
        return f"{super().description}; {', '.join(ranks)}"

    def self_test(self, widths: Sequence[int] = ()) -> list[Check]:
        """Each rank checks its own weights."""
        with self.cluster.workers.transport.working(loads=True):
            checks = super().self_test(widths)
        for rank, reply in enumerate(self.cluster.workers.call("check", list(widths)).replies, 1):
            checks += [replace(c, name=f"rank {rank}: {c.name}") for c in msgspec.convert(reply, list[Check])]
        return checks

    def peaks_bytes(self) -> list[int]:
        return [memory.peak_bytes(self.kernels.device), *self.cluster.workers.call("peak").replies]


class Cluster:
    """Rank 0's view of all the ranks. Creating it runs the handshake and assigns the layers."""

    def __init__(self, transport: Transport, checkpoint: Checkpoint, local: handshake.Handshake) -> None:
        self.workers = WorkerGroup(transport)
        handshakes = [local, *msgspec.convert(self.workers.call("meet").replies, list[handshake.Handshake])]
        handshake.require_agreement(handshakes)
        self.memory_bytes = [rank.memory_bytes for rank in handshakes]
        self.layers = partition.split(checkpoint, self.memory_bytes)
        self.parts = [partition.part_of(checkpoint, rank, layers) for rank, layers in enumerate(self.layers)]

    def load(
        self, checkpoint: Checkpoint, kernels: str, threads: int | None, positions: int = 0, cache_type: str = "f16"
    ) -> PipelineEngine:
        """Load one rank at a time, so that no rank disturbs another's autotuning."""
        with self.workers.transport.working(loads=True):
            local = engine.load(checkpoint, kernels, threads, positions, self.parts[0], cache_type)
        with progress.task("Loading the other ranks' layers", 1):
            cuts = [(layers.start, layers.stop) for layers in self.layers]
            replies = self.workers.call("load", kernels, threads, positions, cache_type, cuts).replies
        first, notices = StageInfo.of(local), list(local.notices)
        stages = [first, *msgspec.convert(replies, list[StageInfo])]
        for rank, stage in enumerate(stages):
            if stage.device != first.device or (stage.device == "cpu" and stage.kernels != first.kernels):
                raise SetupError(
                    f"rank {rank} would run the {stage.kernels} kernels on its {stage.device.upper()}, and rank 0 "
                    f"{first.kernels} on its {first.device.upper()}; use similar machines, or choose --kernels"
                )
            if stage.fuses_multiply_add != first.fuses_multiply_add:
                raise SetupError(
                    f"rank {rank} would run the {stage.detail} kernels, which round unlike rank 0's {first.detail}; "
                    f"use similar machines, or set {ISA_VARIABLE}=portable on every rank"
                )
            notices += [Notice(n.code, f"Rank {rank}: {n.message}") for n in stage.notices if n not in local.notices]
        specs = (attn.spec for attn in checkpoint.tensor_map.stateful_attention)
        needs_snapshots = any(isinstance(spec, DeltaNetSpec) or local.kernels.swa_cache_size(spec) for spec in specs)
        # The engine gets no `pass_timings`: autotuning on one Mac says nothing about wide passes on another.
        model = PipelineModel(local.model, self.workers, needs_snapshots, checkpoint.config.context_length)
        return PipelineEngine(
            checkpoint=checkpoint, notices=tuple(notices), part=local.part, model=model, cluster=self, stages=stages
        )
