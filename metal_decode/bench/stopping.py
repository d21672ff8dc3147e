"""When `compare` stops: after a fixed number of rounds, or once its intervals are narrow enough or its time is up."""

from collections.abc import Sequence
from dataclasses import dataclass

from metal_decode.errors import InputError
from metal_decode.results import stats
from metal_decode.results.record import Comparison, Precision, Record, StopReason

DEFAULT_ROUNDS, DEFAULT_MAX_TIME_S = 6, 600.0
_MIN_ROUNDS = 6  # Fewer rounds can look precise by chance.
# Stopping as soon as an interval is narrow favours runs that underestimate the noise, and up to 7% of verdicts between
# equal engines would name a winner. So a run stops early only if each winner also wins at this confidence.
_CONFIDENCE_TO_STOP = 0.99


@dataclass(frozen=True, kw_only=True)
class Schedule:
    rounds: int = DEFAULT_ROUNDS  # Not a limit in an open-ended run.
    precision: float | None = None  # The largest half-width of an interval, as a share of its speed-up.
    max_time_s: float | None = None
    delay_s: float = 0.0

    def __post_init__(self) -> None:
        if self.rounds < 1:
            raise InputError(f"--rounds is {self.rounds}; it must be at least 1")
        if not (0 < (self.precision or 0.5) <= 1 and 0 < (self.max_time_s or 1) <= 1e6 and 0 <= self.delay_s <= 1e6):
            raise InputError("a limit is out of range; give a precision up to 1, and times from 0 to a million seconds")

    @property
    def is_open_ended(self) -> bool:
        return self.precision is not None or self.max_time_s is not None

    def argv(self) -> list[str]:
        values = {"--precision": self.precision, "--max-time": self.max_time_s, "--delay": self.delay_s}
        argv = [] if self.is_open_ended else ["--rounds", str(self.rounds)]
        return argv + [word for option, value in values.items() if value for word in (option, f"{value:g}")]

    def status(self, record: Record, rounds: int, seconds: float, short_turns: bool) -> Precision:
        """Judge an open-ended run after this many rounds. Its `stopped` is None if the run should go on."""
        pairs = [pair for pair in record.comparisons if not pair.reason]
        widths = [pair.interval[1] / pair.speedup - 1 for pair in pairs if pair.interval]
        widest = max(widths, default=None)
        stopped: StopReason | None = None
        is_narrow = self.precision is not None and widest is not None and widest <= self.precision
        if rounds % 2 == 0:  # An even number of rounds cancels drift.
            is_late = seconds * (rounds + 2) / rounds > (self.max_time_s or DEFAULT_MAX_TIME_S)
            if is_narrow and rounds >= _MIN_ROUNDS and (is_late or not _has_doubtful_winner(pairs, rounds)):
                stopped = "precision reached"
            elif not pairs:
                stopped = "no valid comparison"
            elif is_late:
                stopped = "time up"
        return Precision(self.precision, widest, rounds, seconds, short_turns, stopped)


def _has_doubtful_winner(pairs: Sequence[Comparison], rounds: int) -> bool:
    widening = stats.t_quantile(rounds - 1, _CONFIDENCE_TO_STOP) / stats.t_quantile(rounds - 1, stats.CONFIDENCE)
    for pair in pairs:
        if pair.interval and pair.verdict != "inconclusive":
            factor = (pair.interval[1] / pair.speedup) ** widening
            if pair.speedup / factor <= 1 <= pair.speedup * factor:
                return True
    return False
