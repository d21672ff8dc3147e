"""Several generations on one model: their steps share a pass, and prompts are read a piece at a time between them."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import mlx.core as mx

from metal_decode.errors import SetupError
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import steps
from metal_decode.runtime.generation import Stop, Transcript, Writer, decode
from metal_decode.runtime.prefixes import WORTH_A_PASS, Budget, Prefixes, shared_length
from metal_decode.runtime.scores import Score, score
from metal_decode.runtime.speculation import Speculation

_PIECES = 4  # While others wait, a prompt is read in this share of a pass at a time.


class Update(NamedTuple):
    text: str
    chosen: int  # Tokens so far.
    stop: Stop | None


@dataclass(eq=False)
class Job:
    run: Transcript
    tell: Callable[[Update | Exception], None]  # It ends with an update that has a stop, or with an error.
    reuses: bool = True
    prompt_scores: list[Score] | None = None  # If it is a list, it gets each token's but the first's.
    owner: Hashable = None  # Only the jobs of one owner share cached prefixes.
    request: Hashable = field(default_factory=object)  # The `n` choices of one request share this value.
    cancelled: bool = False  # Any thread may set it.


@dataclass(eq=False)
class _Place:
    job: Job
    sequence: TokenSequence
    writer: Writer
    held: ExitStack = field(repr=False)
    shared: dict[Job, int] = field(default_factory=dict)  # How many prompt tokens each waiting job has in common.

    @property
    def is_reading(self) -> bool:
        return not self.job.run.chosen


class Scheduler:
    def __init__(self, model: Model, speculation: Speculation | None, places: int, budget: Budget) -> None:
        self._model, self._speculation, self._most, self._budget = model, speculation, places, budget
        self.prefixes = Prefixes(model, budget)
        self.waiting: deque[Job] = deque()
        self._places: list[_Place] = []  # The oldest first.
        self._alone: Generator[int, None, None] | None = None  # The steps of the only place, which may speculate.
        self._turn = 0
        self._draft_owner: Hashable = None  # Whose tokens are in the draft model's KV cache.

    @property
    def is_idle(self) -> bool:
        return not (self._places or self.waiting)

    def step(self) -> None:
        """Give each answer a token, and read a piece of one prompt. A failure ends only the jobs that it touches."""
        for place in [place for place in self._places if place.job.cancelled]:
            self._leave(place)
        self._admit()
        while len(self._places) > 1 and self._used_bytes() > self._budget.total:
            full = SetupError("the other requests left no memory for this one; try again, or lower --parallel")
            self._leave(self._by_priority()[-1], full)
        self.prefixes.trim(self._used_bytes())
        running = self._by_priority()[: self._most]  # Any others are paused.
        reading = [place for place in running if place.is_reading]
        if writing := [place for place in running if not place.is_reading]:
            with self._answering_for(writing):
                self._write_alone(writing[0]) if len(self._places) == 1 else self._write_together(writing)
        if reading:
            self._turn += 1
            place = reading[self._turn % len(reading)]
            with self._answering_for([place]):
                self._read(place)
        self.prefixes.trim(self._used_bytes())

    def close(self, error: Exception) -> None:
        for place in list(self._places):
            self._leave(place, error)
        while self.waiting:
            self.waiting.popleft().tell(error)

    def _used_bytes(self) -> int:
        """After the next step."""
        runs = ((place.sequence, place.job.run) for place in self._places)
        return sum(
            self._budget.size(max(own.capacity, len(run.prompt_tokens) + len(run.chosen) + 1)) for own, run in runs
        )

    def _by_priority(self) -> list[_Place]:
        """The oldest place of every request, then the second oldest of every request, and so on."""
        counts, ranks = Counter[Hashable](), {}
        for place in self._places:
            ranks[place] = counts[place.job.request]
            counts[place.job.request] += 1
        return sorted(self._places, key=ranks.__getitem__)

    def _admit(self) -> None:
        """Requests take turns. A request with fewer running choices may preempt one from a request with more."""
        self.waiting = deque(job for job in self.waiting if not job.cancelled)
        while job := self._next_waiting():
            self.waiting.remove(job)
            self.waiting = deque(sorted(self.waiting, key=lambda each: each.request == job.request))
            self._enter(job)

    def _next_waiting(self) -> Job | None:
        counts = Counter(place.job.request for place in self._places)
        ready = (job for job in self.waiting if not self._follows(job))
        job = min(ready, key=lambda each: counts[each.request], default=None)
        if job is None or not self._places:
            return job
        ahead = sum(min(count, counts[job.request] + 1) for count in counts.values())
        needed_bytes = self._budget.size(len(job.run.prompt_tokens) + 1)
        return job if ahead < self._most and self._used_bytes() + needed_bytes <= self._budget.total else None

    def _follows(self, job: Job) -> bool:
        """Whether another job of the same owner is about to prefill much of this job's prompt."""
        for place in self._places:
            if job.reuses and place.is_reading and place.job.owner == job.owner:
                if job not in place.shared:
                    place.shared[job] = shared_length(place.job.run.prompt_tokens, job.run.prompt_tokens)
                if place.shared[job] > place.sequence.length + WORTH_A_PASS:
                    return True
        return False

    def _enter(self, job: Job) -> None:
        if self._alone:
            with self._answering_for(self._places):
                self._stop_alone()
        try:
            with ExitStack() as held:
                sequence = held.enter_context(self.prefixes.lend(job.run.prompt_tokens, job.reuses, job.owner))
                job.run.reused, writer = sequence.length, Writer(job.run)
                writer.start_prompt()
                self._places.append(_Place(job, sequence, writer, held.pop_all()))
        except Exception as error:
            job.tell(error)

    @contextmanager
    def _answering_for(self, places: Sequence[_Place]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for place in [place for place in places if place in self._places]:
                self._leave(place, error)

    def _leave(self, place: _Place, error: Exception | None = None) -> None:
        self._places.remove(place)
        alone, self._alone = self._alone, None
        try:
            with place.held:  # After an error, its sequence is not kept.
                if alone:
                    alone.close()
                if error:
                    raise error
        except Exception as failure:
            place.job.tell(failure)

    def _read(self, place: _Place) -> None:
        run, sequence, scores = place.job.run, place.sequence, place.job.prompt_scores
        size = self._model.kernels.prefill_tokens // (_PIECES if len(self._places) > 1 else 1)
        start, end = sequence.length, min(sequence.length + max(size, 1), len(run.prompt_tokens))
        sequence.reserve(len(run.prompt_tokens))
        if scores is None:
            logits = steps.prefill(self._model, sequence, run.prompt_tokens[start:end])
        else:
            rows = steps.prefill_logits(self._model, sequence, run.prompt_tokens[start:end])
            following = zip(rows, run.prompt_tokens[start + 1 : end + 1], strict=False)
            scores += [score(row, token, run.rules.alternatives or 0) for row, token in following]
            logits = mx.array(rows[-1:])
        if end == len(run.prompt_tokens):
            place.writer.end_prompt()
            self._tell(place, None if run.stop else cast(int, place.writer.sampler(logits).item()))

    def _write_alone(self, place: _Place) -> None:
        if self._alone is None:
            if self._speculation and self._speculation.draft and self._draft_owner != place.job.owner:
                self._speculation.draft.prefixes.kept.clear()
            self._draft_owner = place.job.owner
            run, sequence, sampler = place.job.run, place.sequence, place.writer.sampler
            logits, left = self._model((sequence, run.chosen[-1:])), run.rules.count - len(run.chosen)
            self._alone = decode(self._model, sequence, logits, sampler, left, self._speculation, run.tally)
        self._tell(place, next(self._alone))

    def _stop_alone(self) -> None:
        assert self._alone
        self._alone.close()
        self._alone = None
        self._places[0].writer.resume()

    def _write_together(self, places: list[_Place]) -> None:
        places = sorted(places, key=lambda place: place.sequence.capacity)  # A GPU compiles a pass for each order.
        logits = self._model(*((place.sequence, place.job.run.chosen[-1:]) for place in places))
        mx.eval(logits)
        for index, place in enumerate(places):
            with self._answering_for([place]):
                row = logits[index : index + 1]
                steps.finite(row)
                self._tell(place, cast(int, place.writer.sampler(row).item()))

    def _tell(self, place: _Place, token: int | None) -> None:
        run = place.job.run
        place.job.tell(Update("" if token is None else place.writer.write(token), len(run.chosen), run.stop))
        if run.stop:
            self._leave(place)
