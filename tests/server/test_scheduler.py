"""The scheduler, stepped by hand."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from metal_decode import CheckError, InputError, Sampling, SetupError, engine
from metal_decode.engine.select_kernels import KernelSelection
from metal_decode.kernels.metal import MetalKernels
from metal_decode.model import Model
from metal_decode.runtime import prefix_cache, scheduler
from metal_decode.runtime.prefix_cache import CacheBudget
from metal_decode.runtime.scheduler import Job, Scheduler
from metal_decode.runtime.speculative.cost_model import PassCosts
from metal_decode.runtime.speculative.verify_widths import VerifyWidths
from metal_decode.serving.input_processor import GenerationParams
from metal_decode.serving.session import Session
from tests import families
from tests.models import BLOCKY, write_endless
from tests.sets import FACTORIES

ROOMY = CacheBudget(lambda positions: positions + -positions % 256, 10**9, 10**9)  # A byte for each position.


def words(seed, count):
    return np.random.default_rng(seed).integers(260, 300, count).tolist()


class Bench:
    def __init__(self, path, kernels="cpu", draft="lookup", places=4, budget=ROOMY, draft_length=None):
        self.session = Session(path, kernels, None, None, draft, draft_length=draft_length)
        self.scheduler = Scheduler(self.session.engine.model, self.session.draft_setup.speculation, places, budget)
        self.told = {}

    def add(self, prompt, count=20, sampling=None, **options):
        request = GenerationParams(
            count, sampling or Sampling(), (), ignore_eos="json_schema" not in options, **options
        )
        told = []
        job = Job(self.session.input_processor.completion(prompt, request), told.append)
        self.told[job] = (told, prompt, request)
        self.scheduler.waiting.append(job)
        return job

    def step(self, count=None):
        for _ in range(count or 5000):
            self.scheduler.step()
            if count is None and self.scheduler.is_idle:
                return
        assert count

    def error(self, job):
        return self.told[job][0][-1]

    def assert_as_alone(self, *jobs):
        plain = Session(self.session.engine.checkpoint.paths[0], self.session.engine.kernels.name, None, None, "off")
        for job in jobs or self.told:
            told, prompt, request = self.told[job]
            plain._completion.sequences.clear()
            run, pieces = plain.generate(prompt, request)
            assert "".join(update.text for update in told) == "".join(pieces)
            assert (job.state.sampled, job.state.logprobs, told[-1].stop) == (run.sampled, run.logprobs, run.stop)


@pytest.fixture(autouse=True)
def _steady_costs(monkeypatch):
    """Every pass takes its expected time, so that the machine's load cannot change which tokens are drafted."""
    observe = PassCosts.observe

    def as_expected(self, width, seconds, n_sequences=1):
        observe(self, width, self.curve()[width], n_sequences)

    monkeypatch.setattr(PassCosts, "observe", as_expected)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_endless(
        tmp_path_factory.mktemp("scheduled") / "m.gguf", replace(BLOCKY, layers=1, intermediate_size=256), "Q8_0"
    )


@pytest.fixture
def bench(native, path):
    return Bench(path)


@pytest.fixture
def passes(monkeypatch):
    """The spans of each."""
    seen, call = [], Model.__call__

    def record(self, *feeds, **how):
        seen.append(tuple(tokens.size if isinstance(tokens, mx.array) else len(tokens) for _, tokens in feeds))
        return call(self, *feeds, **how)

    monkeypatch.setattr(Model, "__call__", record)
    return seen


@pytest.mark.parametrize("draft", ["off", "lookup"])
@pytest.mark.parametrize("gap", [1, 7, 30])
def test_each_request_gets_the_tokens_that_it_would_get_alone(native, path, draft, gap):
    """They come and go, so the first moves between running alone and sharing a pass."""
    bench, schema = Bench(path, draft=draft), {"type": "array", "items": {"type": "boolean"}, "minItems": 9}
    for first in (
        {"sampling": Sampling(temp=4, seed=1, frequency_penalty=0.2), "logprobs": 2},
        {"json_schema": schema},
    ):
        bench.add(words(0, 240), 150, **first)
        for seed in range(5):
            bench.step(gap)
            bench.add(
                words(seed, 3 + 40 * seed), 4 + seed, Sampling(temp=seed, top_k=(5 if seed else 0), seed=seed or None)
            )
        bench.step()
    bench.assert_as_alone()


@pytest.mark.parametrize("family", ["qwen35moe", "gemma4", "gpt-oss"])
def test_prefixes_are_reused_exactly_on_windows_and_recurrent_state(native, tmp_path, family):
    bench, document = Bench(families.write(family, tmp_path / "m.gguf", "Q8_0")), words(0, 700)
    first = bench.add(document + words(1, 8), 40)
    bench.step(10)
    beside = bench.add(document + words(2, 8))  # While the first is still writing.
    bench.step()
    later, inside = (
        bench.add(first.state.prompt_tokens + first.state.tokens + words(3, 5)),
        bench.add(document[:300] + words(4, 5)),
    )
    bench.step()
    again = bench.add(document[:300] + words(5, 5))
    bench.step()
    assert min(beside.state.cached_tokens, later.state.cached_tokens - 40) >= 690
    assert (inside.state.cached_tokens <= 300, again.state.cached_tokens >= 289) == (True, True)
    bench.assert_as_alone()


def test_it_runs_on_every_kernel_set(path, kernel_set, monkeypatch):
    monkeypatch.setattr(engine, "select_kernels", lambda *given: KernelSelection(FACTORIES[kernel_set]()))
    bench = Bench(path, kernel_set, "off")
    first = bench.add(words(0, 6), 3)
    bench.step(1)
    second = bench.add(words(0, 6), 3)
    bench.step()
    assert (second.state.cached_tokens, second.state.tokens) == (5, first.state.tokens)
    bench.assert_as_alone(first)


def test_up_to_parallel_share_a_pass(native, path, passes):
    bench = Bench(path, places=3)
    for seed in range(4):
        bench.add(words(seed, 4), 10)
    bench.step()
    assert max(map(len, passes)) == 3


@pytest.mark.parametrize("count", [2, 3, 8])
def test_requests_in_a_batch_speculate_where_the_pass_has_room(native, path, passes, count):
    """Each is asked twice, and the second time drafts from its first answer."""
    bench = Bench(path, places=8)
    for _ in range(2):
        del passes[:]
        jobs = [bench.add(words(seed, 4), 60, Sampling(temp=8, seed=seed)) for seed in range(count)]
        bench.step()
    batches = [widths for widths in passes if len(widths) > 1]
    assert max(map(sum, batches)) <= 8
    if count < 8:
        assert sum(max(widths) > 1 for widths in batches if len(widths) == count) > 5
        assert min(job.state.draft_stats.accepted for job in jobs) > 15
    bench.assert_as_alone()


@pytest.mark.parametrize(("owner", "is_shared"), [("a key", True), ("another key", False)])
def test_a_repeated_question_drafts_from_its_earlier_answer_only_for_the_same_owner(bench, owner, is_shared):
    for each in ("a key", owner):
        job = bench.add(words(0, 30), 64, Sampling(temp=30, seed=1))
        job.owner, job.use_prefix_cache = each, False
        bench.step()
    assert job.state.draft_stats.accepted >= 50 if is_shared else job.state.draft_stats.accepted < 5


def test_no_request_in_a_batch_gets_a_width_whose_attention_rounds_differently(native, path, passes, monkeypatch):
    monkeypatch.setattr(VerifyWidths, "allowed", lambda *given: {1, 2, 4})
    bench = Bench(path, draft=path, draft_length=3)
    for seed in range(2):
        bench.add(words(seed, 9), 30)
    bench.step()
    assert {width for widths in passes if len(widths) > 1 for width in widths} <= {1, 2, 4}
    assert (4, 4) in passes


def test_a_long_prompt_is_read_in_pieces_while_others_write(bench, passes):
    writing = bench.add(words(0, 4), 500)
    bench.step(3)
    long, short = bench.add(words(1, 1000)), bench.add(words(2, 4), 1)
    del passes[:]
    while not long.state.sampled:
        before = len(writing.state.sampled)
        bench.step(1)
        assert len(writing.state.sampled) > before
    assert (max(map(sum, passes)), short.state.stop) == (32, "length")


def test_requests_that_share_a_prompt_read_it_once(bench):
    jobs = [bench.add([*words(0, 500), 300 + seed]) for seed in range(4)]
    bench.step()
    assert sum(501 - job.state.cached_tokens for job in jobs) < 501 + 3 * 65


@pytest.mark.parametrize("when", ["waiting", "reading", "alone", "together"])
def test_a_cancelled_job_frees_its_place_within_a_step(native, path, when):
    bench = Bench(path, places=2 if when == "together" else 1)
    other = bench.add(words(5, 4), 200) if when == "together" else None
    gone, next_ = bench.add(words(0, 900 if when == "reading" else 4), 900), bench.add(words(1, 4))
    bench.step(1 + (3 if when != "waiting" else 0)) if when != "waiting" else None
    gone.cancelled, before = True, len(gone.state.sampled)
    bench.step(1)
    assert (len(gone.state.sampled), len(next_.state.sampled)) == (before, 1)
    bench.step()
    bench.assert_as_alone(*filter(None, [next_, other]))


def test_idle_prefixes_stay_within_their_bound_and_the_latest_are_kept(native, path, monkeypatch):
    bench = Bench(path, budget=replace(ROOMY, idle=3 * 256))
    for seed in (0, 1, 2, 0, 3):
        bench.add([260 + seed, *words(seed, 100)], 2)
        bench.step()
        assert sum(each.capacity for each in bench.scheduler.prefix_cache.sequences) <= 3 * 256
    assert [each.tokens[0] - 260 for each in bench.scheduler.prefix_cache.sequences] == [2, 0, 3]
    bench.add(words(7, 1000), 2)
    bench.step()
    assert [each.tokens[0] - 260 for each in bench.scheduler.prefix_cache.sequences] == [2, 0, 3], (
        "one too large evicts none"
    )
    monkeypatch.setattr(prefix_cache, "MAX_IDLE_SEQUENCES", 2)
    bench.step(1)
    assert len(bench.scheduler.prefix_cache.sequences) == 2


def test_a_short_shared_start_does_not_cost_a_long_conversation_its_cache(bench):
    for prompt in (words(0, 600), words(0, 600)[:20] + [301] * 5, words(0, 600)):
        job = bench.add(prompt, 2)
        bench.step()
    assert job.state.cached_tokens == 599


def test_when_memory_is_short_a_job_waits_and_the_youngest_gives_way(native, path):
    bench = Bench(path, draft="off", budget=replace(ROOMY, total=512))
    old, young, waits = bench.add(words(0, 240), 40), bench.add(words(1, 4), 200), bench.add(words(2, 4))
    bench.step(5)
    assert not waits.state.sampled
    bench.step()
    assert isinstance(bench.error(young), SetupError)
    bench.assert_as_alone(old, waits)


@pytest.mark.parametrize("others", [0, 2])
@pytest.mark.parametrize("after", [0, 5])
def test_one_jobs_failure_ends_no_other(bench, others, after):
    def allowed(tokens):
        if len(tokens) >= after:
            raise InputError("too complex")
        return np.ones(bench.session.engine.checkpoint.config.vocab_size, bool)

    bad, good = bench.add(words(0, 4)), [bench.add(words(seed + 1, 4)) for seed in range(others)]
    bad.state.config = replace(bad.state.config, allowed=allowed)
    bench.step()
    good.append(bench.add(words(0, 4)))
    bench.step()
    assert isinstance(bench.error(bad), InputError)
    bench.assert_as_alone(*good)


def test_a_row_that_is_not_finite_fails_alone_and_its_cache_is_dropped(bench, monkeypatch):
    bad, good, call = bench.add(words(0, 40)), bench.add(words(1, 4)), Model.__call__
    bench.step(6)
    with monkeypatch.context() as patch:
        spoil = lambda *feeds: mx.array([[np.nan if feed[0].length > 40 else 1] for feed in feeds for _ in feed[1]])  # noqa: E731
        patch.setattr(Model, "__call__", lambda self, *feeds, **how: call(self, *feeds, **how) * spoil(*feeds))
        bench.step(1)
    again = bench.add(words(0, 40))
    bench.step()
    assert (type(bench.error(bad)), again.state.cached_tokens) == (CheckError, 0)
    bench.assert_as_alone(good, again)


def test_a_job_that_waits_for_a_shared_prompt_holds_up_no_other(bench):
    _, follower, other = bench.add(words(0, 900)), bench.add(words(0, 900)), bench.add(words(1, 4))
    bench.step(2)
    assert (len(other.state.sampled) > 0, follower in bench.scheduler.waiting) == (True, True)


def test_a_full_cache_gives_up_its_oldest_prefix_and_not_its_newest(native, path):
    bench, opening = Bench(path, budget=replace(ROOMY, total=1024, idle=1024)), [1, 2, 3]
    for prompt in (words(1, 100), words(2, 100), words(3, 400), words(4, 10), words(3, 400)):
        job = bench.add(opening + prompt, 2)
        bench.step()
    assert job.state.cached_tokens == 402


def test_a_snapshot_is_taken_where_a_piece_ends(native, tmp_path):
    bench = Bench(families.write("qwen35moe", tmp_path / "m.gguf", "Q8_0"))
    for ending in (words(1, 16), [301] * 9):
        job = bench.add(words(0, 128) + ending)
        bench.step()
    assert job.state.cached_tokens == 128


@pytest.mark.slow
@pytest.mark.metal
def test_on_metal_a_step_of_more_than_eight_requests_is_split_and_each_gets_its_own_bits(gpu, path, monkeypatch):
    monkeypatch.setattr(engine, "select_kernels", lambda *given: KernelSelection(MetalKernels()))
    batches, call = [], Model.__call__
    monkeypatch.setattr(
        Model, "__call__", lambda self, *fed, **how: batches.append(len(fed)) or call(self, *fed, **how)
    )
    bench = Bench(path, "metal", "off", places=10)
    for seed in range(10):
        bench.add([260 + seed, 270], count=11, logprobs=1)
    bench.step()
    assert max(batches) == 8
    bench.assert_as_alone()


def test_many_choices_of_one_prompt_are_not_each_compared_with_every_other(path, monkeypatch):
    compare, calls, bench = scheduler.common_prefix_length, [], Bench(path)
    monkeypatch.setattr(scheduler, "common_prefix_length", lambda *pair: calls.append(pair) or compare(*pair))
    jobs = [bench.add(words(0, 200), 1) for _ in range(32)]
    bench.step()
    assert [job.state.cached_tokens for job in jobs] == [0, *[199] * 31]
    assert len(calls) <= len(jobs)
