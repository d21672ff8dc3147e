"""Progress of long tasks. The library only reports it; the command line decides how it looks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int], AbstractContextManager[Advance]]


@contextmanager
def silent(description: str, total: int) -> Iterator[Advance]:
    yield lambda amount: None


display: ContextVar[Display] = ContextVar("display", default=silent)


def task(description: str, total: int) -> AbstractContextManager[Advance]:
    """Open a task of `total` units. Call the value that it yields with the units done since the last call."""
    return display.get()(description, total)


def time_left(elapsed_s: float, done: float, total: float) -> str:
    """Estimate the rest of a task from its pace so far. The text is empty once the task is done."""
    left_s = elapsed_s * (total - done) / done
    return "" if left_s <= 0 else f"about {left_s / 60:.0f} min left" if left_s >= 120 else f"about {left_s:.0f} s left"
