"""What a record says besides the timings: the model's files, the host, and the command that repeats the run."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from metal_decode.bench import host
from metal_decode.bench.load_monitor import LoadMonitor
from metal_decode.bench.workload import model_facts
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache
from metal_decode.results.assess import advised
from metal_decode.results.comparison import foreseen_faults
from metal_decode.results.record import Arm, Host, ModelFacts, Record
from metal_decode.utils.diagnostics import Notice

_log = logging.getLogger(__name__)


def facts_with_digest(checkpoint: Checkpoint) -> ModelFacts:
    digest = cache.digest(checkpoint)
    _require_same_files(checkpoint)
    return model_facts(checkpoint, digest)


def stamped(record: Record, verb: str, checkpoint: Checkpoint, argv: Sequence[str]) -> Record:
    created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return replace(record, created=created, command=["metal-decode", verb, checkpoint.portable_name, *argv])


def _require_same_files(checkpoint: Checkpoint) -> None:
    """Raise if a model file has changed, because the record holds the digest of the original."""
    for file in checkpoint.files:
        file.require_in_place()


class HostWatch:
    """Between turns, samples the host's load and checks the model's files. Between rounds, probes the bandwidth."""

    def __init__(
        self, checkpoints: Sequence[Checkpoint], device: str, threads: Sequence[int], samples_turns: bool = True
    ) -> None:
        """With `samples_turns=False`, the runners sample `monitor` themselves."""
        self._samples_turns = samples_turns
        self._checkpoints, self._device, self._threads = checkpoints, device, threads
        self._host = host.describe(device, *threads)
        self.monitor = LoadMonitor(max(threads) if device == "cpu" else 0)

    def before_turn(self) -> None:
        self.monitor.restart()

    def after_turn(self) -> None:
        for checkpoint in self._checkpoints:
            _require_same_files(checkpoint)
        if self._samples_turns:
            self.monitor.sample()

    def between_rounds(self) -> None:
        self._host = host.with_bandwidth_probe(self._host, self._device, *self._threads)

    def warn_early(self, pairs: Iterable[tuple[Arm, Arm]]) -> None:
        """Before the first round, log what will make a pair of our arm and a peer's invalid, or disturb the timings."""
        messages = [notice.message for notice in self.monitor.foreseen()]
        for ours, peer in pairs:
            if faults := foreseen_faults(ours, peer, self._host):
                messages.append(f"The comparison with {peer.label} will be invalid: {advised('; '.join(faults))}")
        for message in dict.fromkeys(messages):
            _log.warning("%s", message)

    def seen(self) -> tuple[Host, list[Notice]]:
        return self._host, self.monitor.notices
