"""A model split by layers over the ranks of `mx.distributed`. Rank 0 runs the command, and the others follow it."""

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
from metal_decode.utils import progress
from metal_decode.utils.diagnostics import Check, Notice


@dataclass(frozen=True, kw_only=True)
class PipelineEngine(engine.Engine):
    model: PipelineModel
    cluster: "Cluster"
    stages: list[StageInfo]

    @property
    def stage_memory(self) -> list[tuple[Checkpoint, int]]:
        """Less what a rank's own kernels take beyond ours, with which the caller counts."""
        each = zip(self.cluster.parts, self.cluster.memory_bytes, self.stages, strict=True)
        return [
            (part, available - stage.needed_bytes + memory.needed_bytes(part, self.kernels, 0))
            for part, available, stage in each
        ]

    @property
    def description(self) -> str:
        each = (
            f"rank {rank} has layers {layers.start} to {layers.stop - 1} on {stage.kernels}"
            for rank, (layers, stage) in enumerate(zip(self.cluster.layers, self.stages, strict=True))
        )
        return f"{super().description}; {', '.join(each)}"

    def self_test(self, widths: Sequence[int] = ()) -> list[Check]:
        """Each rank checks its own weights."""
        with self.cluster.workers.transport.working(loads=True):
            checks = super().self_test(widths)
        for rank, reply in enumerate(self.cluster.workers.ask("check", list(widths)).replies, 1):
            checks += [replace(each, name=f"rank {rank}: {each.name}") for each in msgspec.convert(reply, list[Check])]
        return checks

    def peaks_bytes(self) -> list[int]:
        return [memory.peak_bytes(self.kernels.device), *self.cluster.workers.ask("peak").replies]


class Cluster:
    """Rank 0's view of ranks that have agreed."""

    def __init__(self, transport: Transport, checkpoint: Checkpoint, own: handshake.Handshake) -> None:
        self.workers = WorkerGroup(transport)
        everyone = [own, *msgspec.convert(self.workers.ask("meet").replies, list[handshake.Handshake])]
        handshake.require_agreement(everyone)
        self.memory_bytes = [each.memory_bytes for each in everyone]
        self.layers = partition.split(checkpoint, self.memory_bytes)
        self.parts = [partition.part_of(checkpoint, *each) for each in enumerate(self.layers)]

    def load(self, checkpoint: Checkpoint, kernels: str, threads: int | None, positions: int = 0) -> PipelineEngine:
        """One rank after another, so that no Mac's trial is disturbed."""
        with self.workers.transport.working(loads=True):
            own = engine.load(checkpoint, kernels, threads, positions, self.parts[0])
        with progress.task("Loading the other ranks' layers", 1):
            cuts = [(each.start, each.stop) for each in self.layers]
            replies = self.workers.ask("load", kernels, threads, positions, cuts).replies
        stages, notices = [StageInfo.of(own), *msgspec.convert(replies, list[StageInfo])], list(own.notices)
        for rank, stage in enumerate(stages):
            if stage.device != own.kernels.device or (stage.device == "cpu" and stage.kernels != own.kernels.name):
                raise SetupError(
                    f"rank {rank} would run the {stage.kernels} kernels on its {stage.device.upper()}, and rank 0 "
                    f"{own.kernels.name} on its {own.kernels.device.upper()}; use like machines, or choose --kernels"
                )
            notices += [
                Notice(each.code, f"Rank {rank}: {each.message}") for each in stage.notices if each not in own.notices
            ]
        specs = (attn.spec for attn in checkpoint.tensor_map.stateful_attention)
        needs_snapshots = any(isinstance(spec, DeltaNetSpec) or own.kernels.swa_cache_size(spec) for spec in specs)
        # Without `costs`: one Mac's trial says nothing of another's wide passes.
        model = PipelineModel(own.model, self.workers, needs_snapshots, checkpoint.config.context_length)
        return PipelineEngine(
            checkpoint=checkpoint, notices=tuple(notices), part=own.part, model=model, cluster=self, stages=stages
        )
