"""Continuous batching: requests share each decode step, and chunked prefill runs between the steps."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, cast

import mlx.core as mx

from metal_decode.errors import SetupError
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import decode_loop
from metal_decode.runtime.generation import OutputProcessor, RequestState, Stop, decode, speculating
from metal_decode.runtime.logprobs import TokenLogprob, token_logprob
from metal_decode.runtime.prefix_cache import MIN_USEFUL_PREFIX, CacheBudget, PrefixCache, common_prefix_length
from metal_decode.runtime.speculative.speculator import SpeculativeConfig, Speculator

_CHUNK_DIVISOR = 4  # While several slots are in use, prefill chunks are this many times smaller.


class Update(NamedTuple):
    text: str
    n_sampled: int  # The number of tokens sampled so far.
    stop: Stop | None


@dataclass(eq=False)
class Job:
    state: RequestState
    on_update: Callable[[Update | Exception], None]  # The last call has a `stop`, or is an error.
    use_prefix_cache: bool = True
    prompt_logprobs: list[TokenLogprob] | None = None  # If a list, it is filled for each prompt token but the first.
    owner: Hashable = None  # Only the jobs of one owner share cached prefixes and earlier answers.
    request: Hashable = field(default_factory=object)  # The `n` choices of one request share this value.
    cancelled: bool = False  # Any thread may set it.


@dataclass(eq=False)
class _Slot:
    job: Job
    sequence: TokenSequence
    output: OutputProcessor
    speculator: Speculator | None
    cleanup: ExitStack = field(repr=False)
    shared: dict[Job, int] = field(default_factory=dict)  # How many prompt tokens each waiting job has in common.

    @property
    def is_prefilling(self) -> bool:
        return not self.job.state.sampled

    @property
    def next_capacity(self) -> int:
        return max(self.sequence.capacity, len(self.job.state.prompt_tokens) + len(self.job.state.sampled) + 1)


class Scheduler:
    def __init__(self, model: Model, speculation: SpeculativeConfig | None, slots: int, budget: CacheBudget) -> None:
        self._model, self._speculation, self._max_running, self._budget = model, speculation, slots, budget
        self.prefix_cache = PrefixCache(model, budget)
        self.waiting: deque[Job] = deque()
        self._slots: list[_Slot] = []  # The oldest first.
        self._single_decode: Generator[int, None, None] | None = None  # A lone slot's loop, which pipelines steps.
        self._prefill_turn = self._draft_turn = 0

    @property
    def is_idle(self) -> bool:
        return not (self._slots or self.waiting)

    def step(self) -> None:
        """Run a decode pass for the running jobs, then prefill one chunk. A failure ends only the jobs involved."""
        for slot in [slot for slot in self._slots if slot.job.cancelled]:
            self._release(slot)
        self._admit()
        while len(self._slots) > 1 and self._used_bytes() > self._budget.total:
            full = SetupError("the other requests left no memory for this one; try again, or lower --parallel")
            self._release(self._by_priority()[-1], full)
        self.prefix_cache.trim(self._used_bytes())
        running = self._by_priority()[: self._max_running]  # The other slots are preempted.
        prefilling, is_alone = [slot for slot in running if slot.is_prefilling], len(self._slots) == 1
        for batch in self._decode_batches([slot for slot in running if not slot.is_prefilling]):
            with self._fail_on_error(batch):
                self._decode_single(batch[0]) if is_alone else self._decode_batch(batch)
        if prefilling:
            self._prefill_turn += 1
            slot = prefilling[self._prefill_turn % len(prefilling)]
            with self._fail_on_error([slot]):
                self._prefill_chunk(slot)
        self.prefix_cache.trim(self._used_bytes())

    def close(self, error: Exception) -> None:
        for slot in list(self._slots):
            self._release(slot, error)
        while self.waiting:
            self.waiting.popleft().on_update(error)

    def _used_bytes(self) -> int:
        return sum(self._budget.size(slot.next_capacity) for slot in self._slots)

    def _by_priority(self) -> list[_Slot]:
        """Return the oldest slot of every request, then the second oldest of every request, and so on."""
        counts, ranks = Counter[Hashable](), {}
        for slot in self._slots:
            ranks[slot] = counts[slot.job.request]
            counts[slot.job.request] += 1
        return sorted(self._slots, key=ranks.__getitem__)

    def _admit(self) -> None:
        """Requests take turns. A request with fewer running choices may preempt one from a request with more."""
        self.waiting = deque(job for job in self.waiting if not job.cancelled)
        while job := self._next_waiting():
            self.waiting.remove(job)
            self.waiting = deque(sorted(self.waiting, key=lambda other: other.request == job.request))
            self._start(job)

    def _next_waiting(self) -> Job | None:
        counts = Counter(slot.job.request for slot in self._slots)
        ready = (job for job in self.waiting if not self._awaits_prefix(job))
        job = min(ready, key=lambda other: counts[other.request], default=None)
        if job is None or not self._slots:
            return job
        ahead = sum(min(count, counts[job.request] + 1) for count in counts.values())  # Slots with higher priority.
        needed_bytes = self._budget.size(len(job.state.prompt_tokens) + 1)
        return job if ahead < self._max_running and self._used_bytes() + needed_bytes <= self._budget.total else None

    def _awaits_prefix(self, job: Job) -> bool:
        """Whether the job should wait, because a slot of the same owner is about to prefill much of its prompt."""
        for slot in self._slots:
            has_much_to_prefill = len(slot.job.state.prompt_tokens) > slot.sequence.length + MIN_USEFUL_PREFIX
            if job.use_prefix_cache and has_much_to_prefill and slot.job.owner == job.owner:
                if job not in slot.shared:
                    slot.shared[job] = common_prefix_length(slot.job.state.prompt_tokens, job.state.prompt_tokens)
                if slot.shared[job] > slot.sequence.length + MIN_USEFUL_PREFIX:
                    return True
        return False

    def _start(self, job: Job) -> None:
        if self._single_decode:  # The lone slot goes back to batched decode steps.
            with self._fail_on_error(self._slots):
                self._single_decode.close()
                self._single_decode = None
                self._slots[0].output.resume()
        try:
            with ExitStack() as cleanup:
                acquisition = self.prefix_cache.acquire(job.state.prompt_tokens, job.use_prefix_cache, job.owner)
                sequence = cleanup.enter_context(acquisition)
                job.state.cached_tokens = sequence.length
                speculator = cleanup.enter_context(
                    speculating(self._speculation, self._model, sequence, job.state, job.owner)
                )
                self._slots.append(_Slot(job, sequence, OutputProcessor(job.state), speculator, cleanup.pop_all()))
        except Exception as error:
            job.on_update(error)

    @contextmanager
    def _fail_on_error(self, slots: Sequence[_Slot]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for slot in [slot for slot in slots if slot in self._slots]:
                self._release(slot, error)

    def _release(self, slot: _Slot, error: Exception | None = None) -> None:
        self._slots.remove(slot)
        single_decode, self._single_decode = self._single_decode, None
        try:
            with slot.cleanup:  # Raising inside this block makes the prefix cache drop the sequence.
                if single_decode:
                    single_decode.close()
                if error:
                    raise error
        except Exception as failure:
            slot.job.on_update(failure)

    def _prefill_chunk(self, slot: _Slot) -> None:
        state, sequence, logprobs = slot.job.state, slot.sequence, slot.job.prompt_logprobs
        size = self._model.kernels.prefill_chunk // (_CHUNK_DIVISOR if len(self._slots) > 1 else 1)
        start, end = sequence.length, min(sequence.length + max(size, 1), len(state.prompt_tokens))
        sequence.reserve(len(state.prompt_tokens))
        if logprobs is None:
            logits = decode_loop.prefill(self._model, sequence, state.prompt_tokens[start:end])
        else:
            rows = decode_loop.prefill_logits(self._model, sequence, state.prompt_tokens[start:end])
            next_tokens = zip(rows, state.prompt_tokens[start + 1 : end + 1], strict=False)
            logprobs += [token_logprob(row, token, state.config.top_logprobs or 0) for row, token in next_tokens]
            logits = mx.array(rows[-1:])
        if end == len(state.prompt_tokens):
            slot.output.end_prompt()
            self._emit(slot, None if state.stop else self._sample(slot, logits))

    def _decode_single(self, slot: _Slot) -> None:
        if self._single_decode is None:
            model, state, sequence, sampler = self._model, slot.job.state, slot.sequence, slot.output.sampler
            logits, count = model((sequence, state.sampled[-1:])), state.config.max_tokens - len(state.sampled)
            self._single_decode = decode(model, sequence, logits, sampler, count, slot.speculator)
        self._emit(slot, next(self._single_decode))

    def _decode_batches(self, slots: list[_Slot]) -> list[list[_Slot]]:
        """Split a decode step where a larger batch would round differently. Sorting lets compiled passes be reused."""
        slots = sorted(slots, key=lambda slot: (slot.sequence.capacity, slot.sequence.length))
        size = self._model.kernels.max_decode_batch or self._max_running
        return [slots[start : start + size] for start in range(0, len(slots), size)]

    def _decode_batch(self, slots: list[_Slot]) -> None:
        drafts = self._drafts(slots)
        if not (slots := [slot for slot in slots if slot in self._slots]):  # A drafter may have failed.
            return
        feeds = [(slot.sequence, [slot.job.state.sampled[-1], *drafts[slot]]) for slot in slots]
        start_s = time.perf_counter()
        logits = self._model(*feeds, all_logits=True)
        mx.eval(logits)
        if self._speculation and logits.shape[0] in self._speculation.verify_widths.costs:
            self._speculation.costs.observe(logits.shape[0], time.perf_counter() - start_s, len(slots))
        for slot, end in zip(slots, accumulate(len(tokens) for _, tokens in feeds), strict=True):
            with self._fail_on_error([slot]):
                self._verify(slot, drafts[slot], logits[end - len(drafts[slot]) - 1 : end])

    def _drafts(self, slots: list[_Slot]) -> dict[_Slot, list[int]]:
        """Give the pass's spare tokens to the drafts that raise its expected tokens for its cost. Slots take turns."""
        drafts: dict[_Slot, list[int]] = {slot: [] for slot in slots}
        if not self._speculation or (self._speculation.costs.needs_step and not self._speculation.length):
            return drafts
        self._speculation.costs.decay()
        n_others, other_tokens, drafting_cost = len(slots) - 1, len(slots) - 1.0, 0.0
        self._draft_turn = (self._draft_turn + 1) % len(slots)
        for slot in slots[self._draft_turn :] + slots[: self._draft_turn]:
            with self._fail_on_error([slot]):
                if slot.speculator and 1 in (costs := slot.speculator.width_costs(n_others)):
                    plan = slot.speculator.plan({w: c + drafting_cost for w, c in costs.items()}, True, other_tokens)
                    drafts[slot], n_others = plan.draft, n_others + len(plan.draft)
                    other_tokens, drafting_cost = plan.expected_tokens - 1, drafting_cost + plan.drafting_cost
            if drafts[slot] and self._model.kernels.compiles:
                break  # Each combination of draft lengths would be traced anew.
        return drafts

    def _verify(self, slot: _Slot, draft: list[int], logits: mx.array) -> None:
        """Emit the accepted draft tokens and one more. The sequence then holds every token but that last one."""
        state = slot.job.state
        state.draft_stats.drafted += len(draft)
        for index, expected in enumerate([*draft, None]):
            decode_loop.require_finite(row := logits[index : index + 1])
            token = self._sample(slot, row)
            if token == expected:
                state.draft_stats.accepted += 1
            text = slot.output.write(token)
            if is_last := bool(state.stop) or token != expected:
                slot.sequence.rewind(len(state.prompt_tokens) + len(state.sampled) - 1)
            self._report(slot, text)
            if is_last:
                return

    def _sample(self, slot: _Slot, logits: mx.array) -> int:
        token = cast(int, slot.output.sampler(logits).item())
        if slot.speculator:
            slot.speculator.append(token)
        return token

    def _emit(self, slot: _Slot, token: int | None) -> None:
        self._report(slot, "" if token is None else slot.output.write(token))

    def _report(self, slot: _Slot, text: str) -> None:
        state = slot.job.state
        slot.job.on_update(Update(text, len(state.sampled), state.stop))
        if state.stop:
            self._release(slot)
