"""Runs engines in interleaved rounds, and merges each engine's rounds into its arms."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Protocol

from metal_decode.bench import worker
from metal_decode.bench.peers.base import Runner
from metal_decode.bench.stopping import DEFAULT_MAX_TIME_S, Schedule
from metal_decode.bench.workload import Measurement
from metal_decode.errors import SetupError
from metal_decode.results import stats
from metal_decode.results.assess import assess
from metal_decode.results.comparison import PHASES
from metal_decode.results.record import Arm, Host, ModelFacts, Record
from metal_decode.utils import progress
from metal_decode.utils.diagnostics import Notice

_log = logging.getLogger(__name__)


class Watch(Protocol):
    """Observes the machine and the model's files while the rounds run."""

    def before_turn(self) -> None: ...

    def after_turn(self) -> None:
        """Raises to discard the round."""

    def between_rounds(self) -> None: ...

    def seen(self) -> tuple[Host, list[Notice]]:
        """Return the host's facts, and all the notices so far."""


def unfinished(done: int, total: int, what: str) -> list[Notice]:
    return [Notice("incomplete", f"Only {done} of {total} {what} finished.")] if done < total else []


def interleave(
    model: ModelFacts, runners: Sequence[Runner], schedule: Schedule, watch: Watch, turn_timeout_s: float | None = None
) -> Iterator[Record]:
    """Yield the record so far after each round. The order reverses each round, so that steady drift cancels.

    With `turn_timeout_s`, the runners that can take short turns do so, as one group. The others always run alone.
    """
    together = [index for index, runner in enumerate(runners) if runner.request and turn_timeout_s]
    groups = [*filter(None, [together]), *([index] for index in range(len(runners)) if index not in together)]
    notices, arms, start_s = list[Notice](), [list[Arm]() for _ in runners], time.monotonic()
    for number in count():
        step, of_total = -1 if number % 2 else 1, "" if schedule.is_open_ended else f" of {schedule.rounds}"
        for position, group in enumerate(group[::step] for group in groups[::step]):
            if schedule.delay_s and (number or position):
                with progress.task(f"Waiting {schedule.delay_s:g} s", 1):
                    time.sleep(schedule.delay_s)
            members = [runners[index] for index in group]
            watch.before_turn()
            with progress.task(f"Round {number + 1}{of_total}: {', '.join(runner.name for runner in members)}", 1):
                measurements = _run(members, number, turn_timeout_s)
            watch.after_turn()
            for index, runner, measured in zip(group, members, measurements, strict=True):
                new_arms = [_marked(arm, runner, number) for arm in measured.arms]
                notices += measured.notices
                arms[index] = _merge_rounds(arms[index], new_arms, runner.name) if number else new_arms
        host, host_notices = watch.seen()
        timed = (arm for arm in chain.from_iterable(arms) if arm.samples_ns or not arm.failure)
        record = assess(model, host, timed, notices + host_notices)
        seconds = time.monotonic() - start_s
        record, is_last = _with_status(record, schedule, number + 1, seconds, bool(together))
        if not is_last:
            _log_progress(record, schedule, number + 1, seconds)
        yield record
        if is_last:
            return
        watch.between_rounds()


def figures_of(arm: Arm) -> str:
    phases = [phase for phase in PHASES if arm.samples(phase)]
    figures = [(arm.test(phase), *stats.figure(arm, phase)) for phase in phases]
    return f"{arm.series}: " + ", ".join(f"{test} {estimate.value:.2f} {unit}" for test, estimate, unit in figures)


def _log_progress(record: Record, schedule: Schedule, rounds: int, seconds: float) -> None:
    """Log the figures so far and the time left, with the reason beside each invalid comparison."""
    left = progress.time_left(seconds, rounds, schedule.rounds)
    if schedule.is_open_ended:
        left = progress.time_left(seconds, seconds, schedule.max_time_s or DEFAULT_MAX_TIME_S).replace(
            "about", "at most"
        )
    _log.info("After round %d, with %s:", rounds, left or "one more to go")
    for index, arm in enumerate(record.arms):
        pairs = [pair for pair in record.comparisons if (pair.peer, pair.phase) == (index, "decode")]
        ratios = (f"invalid: {pair.reason}" if pair.reason else f"our speed-up is {pair.speedup:.2f}" for pair in pairs)
        _log.info("  %s", "; ".join([figures_of(arm), *ratios]))


def _run(runners: Sequence[Runner], number: int, turn_timeout_s: float | None) -> list[Measurement]:
    if len(runners) == 1 or turn_timeout_s is None:
        return [runner.run(number) for runner in runners]
    requests = [(runner.name, runner.request(number)) for runner in runners if runner.request]
    return worker.run_in_turns(requests, turn_timeout_s)


def _marked(arm: Arm, runner: Runner, number: int) -> Arm:
    """Set the arm's round and its runner's marks. A label names the user's own arguments and file."""
    arm = replace(arm, rounds=[number] * len(arm.samples_ns or arm.prefill_samples_ns), **runner.marks)
    suffixes = [f"with {arm.peer_args}" if arm.peer_args else "", f"on {arm.peer_model.name}" if arm.peer_model else ""]
    return replace(arm, label=" ".join(filter(None, [arm.label, *suffixes])))


def _with_status(
    record: Record, schedule: Schedule, rounds: int, seconds: float, short_turns: bool
) -> tuple[Record, bool]:
    """Add how far the run has come, and say whether this round is its last."""
    if not schedule.is_open_ended:
        warnings = unfinished(rounds, schedule.rounds, "rounds")
        return replace(record, warnings=record.warnings + warnings), not warnings
    status, warnings = schedule.status(record, rounds, seconds, short_turns), []
    _log.info("%s", status.summary)
    if status.stopped is None:
        warnings = [Notice("incomplete", f"The run ended after {rounds} rounds, before its precision or time limit.")]
    elif status.stopped == "time up" and status.target:
        warnings = [Notice("imprecise", f"{status.summary} Raise --max-time, or close other programs.")]
    return replace(record, precision=status, warnings=record.warnings + warnings), status.stopped is not None


def _merge_rounds(earlier: Sequence[Arm], later: Sequence[Arm], name: str) -> list[Arm]:
    def setup(arm: Arm) -> tuple[object, ...]:
        work = arm.n_gen, arm.n_prompt
        return arm.title, arm.device, arm.kernels, arm.threads, arm.build, work, arm.other_file, arm.other_settings

    if list(map(setup, earlier)) != list(map(setup, later)):
        raise SetupError(f"{name} changed its set-up or tests between rounds; run again, with the same build and model")
    return [
        replace(
            a,
            samples_ns=a.samples_ns + b.samples_ns,
            prefill_samples_ns=a.prefill_samples_ns + b.prefill_samples_ns,
            rounds=a.rounds + b.rounds,
            answers=a.answers + b.answers,
            requests=a.requests + b.requests,
            failure=b.failure,
            steps=a.steps + b.steps,
            split_steps=a.split_steps + b.split_steps,
            peak_memory_bytes=max(a.peak_memory_bytes or 0, b.peak_memory_bytes or 0) or None,
        )
        for a, b in zip(earlier, later, strict=True)
    ]
