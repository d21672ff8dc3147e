"""Guessing, and choosing how much of it to verify."""

import math
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metal_decode import hub
from metal_decode.runtime.prefix_cache import PrefixCache
from metal_decode.runtime.speculative import answer_history
from metal_decode.runtime.speculative.cost_model import PassCosts
from metal_decode.runtime.speculative.draft_model import DraftModel, ModelDrafter
from metal_decode.runtime.speculative.planner import DraftToken, Planner
from metal_decode.runtime.speculative.prompt_lookup import PromptLookupDrafter
from tests.sets import load_model, logits_of

CURVE = {1: 1.0, 2: 1.1, 3: 1.3, 4: 1.6, 5: 2.0, 6: 2.3, 7: 2.7, 8: 3.0}


@given(st.lists(st.integers(0, 5), min_size=1, max_size=14), st.lists(st.integers(0, 5), max_size=3))
def test_lookup_continues_a_longest_match(text, ahead):
    recent = text + ahead
    found = [
        (size, text[end])
        for end in range(len(text))
        for size in range(1, end + 1)
        if text[end - size : end] == recent[-size:]
    ]
    best = [token for size, token in found if size == max(found)[0]]
    guess = PromptLookupDrafter(text).propose(ahead)
    assert guess.token in best if best else guess is None


def test_lookup_prefers_a_long_match_far_back_to_many_short_ones():
    run = list(range(100, 120))
    text = [*run, 7, *[*run[-3:], 8, 9] * 50, *run[-10:], 6, *run]
    assert PromptLookupDrafter(text).propose([]).token == 7


@pytest.mark.parametrize("kinds", [1, 3, 1000])
def test_lookups_work_for_a_token_does_not_grow_with_the_context(kinds):
    def calls(length):
        lookup, count = PromptLookupDrafter(np.random.default_rng(0).integers(0, kinds, length).tolist()), []
        sys.setprofile(lambda *event: count.append(1))
        lookup.append(0)
        lookup.propose([])
        sys.setprofile(None)
        return len(count)

    assert calls(50_000) < 1000


class Constant:
    """It always guesses 7."""

    def __init__(self, odds, price=0.0):
        self.accuracy, self._price, self.asked = odds, price, 0

    def append(self, token):
        pass

    def cost(self):
        return self._price

    def propose(self, ahead):
        self.asked += 1
        return DraftToken(7, id(self), self.accuracy)


@pytest.mark.parametrize("odds", [0.05, 0.2, 0.5, 0.7, 0.9, 0.99])
@pytest.mark.parametrize("costs", [CURVE, {w: float(w) for w in CURVE}, {1: 1.0, 4: 1.2, 8: 2.0}, {1: 1.0}])
def test_the_draft_has_the_most_expected_tokens_over_cost(odds, costs):
    worth = {width: (1 - odds**width) / (1 - odds) / cost for width, cost in costs.items()}
    tensor_map = Planner([Constant(odds)]).plan(costs)
    assert (len(tensor_map.draft) + 1, tensor_map.speedup) == (
        max(worth, key=worth.get),
        pytest.approx(max(worth.values())),
    )


def test_drafts_stop_when_they_fail_and_return_when_they_would_be_right():
    planner, lengths = Planner([Constant(0.9)]), []
    for token in [0] * 80 + [7] * 200:
        lengths.append(len(planner.plan(CURVE).draft))
        planner.append(token)
    assert (lengths[0] > 2, lengths[79], lengths[-1] > 2) == (True, 0, True)


@pytest.mark.parametrize(
    ("free", "price", "is_asked"), [(0.2, 0.15, True), (0.2, 0.9, False), (0.2, math.inf, False), (0.95, 0.15, False)]
)
def test_a_drafter_with_a_cost_is_asked_only_where_it_could_pay(free, price, is_asked):
    paid = Constant(0.8, price)
    planner = Planner([Constant(free), paid])
    hoped = planner.plan(CURVE, run_draft_model=False).speedup
    assert paid.asked == 0
    assert planner.plan(CURVE).speedup == pytest.approx(hoped)
    assert bool(paid.asked) == is_asked


def test_costs_follow_the_machine_and_forget_a_bad_spell():
    costs = PassCosts(CURVE)
    costs.observe(1, 0.01)
    for _ in range(10):
        costs.observe(3, 0.03)
    assert costs.curve()[3] > 2.5
    assert costs.curve()[8] > 6, "a width that was never timed"
    for _ in range(1000):
        costs.decay()
    assert costs.curve() == pytest.approx(CURVE, abs=0.01)


def test_one_stalled_pass_does_not_end_drafting_and_a_step_falls_due():
    costs = PassCosts(CURVE)
    costs.observe(1, 0.01)
    costs.observe(2, 5.0)
    assert (costs.curve()[2] < 1.4, costs.needs_step) == (True, False)
    for _ in range(50):
        costs.observe(2, 0.011)
    assert costs.needs_step


def drafter_of(junior, target, prompt, count):
    model = load_model(junior, "cpu")
    draft = DraftModel(hub.open_checkpoint(junior), hub.open_checkpoint(target), model, PrefixCache(model))
    return model, ModelDrafter(draft, model.sequence(), prompt, count, PassCosts(CURVE))


def test_a_draft_model_proposes_its_own_next_token_whatever_was_kept(native, junior, target):
    text, random = list(range(260, 280)), np.random.default_rng(0)
    model, drafter = drafter_of(junior, target, text, 500)
    for _ in range(25):
        ahead = []
        for _ in range(random.integers(0, 4)):
            ahead.append(drafter.propose(ahead).token)
            assert ahead[-1] == logits_of(model, text + ahead[:-1])[-1].argmax()
        for token in [*ahead[: random.integers(0, 4)], int(random.integers(260, 300))]:
            text = [*text, token]
            drafter.append(token)


def test_a_draft_model_prefills_a_long_prompt_only_for_an_answer_that_repays_it(native, junior, target):
    _, drafter = drafter_of(junior, target, [270] * 2000, 100_000)
    assert drafter.cost() == math.inf
    for _ in range(3000):
        drafter.append(270)
    assert drafter.cost() < 0.2


def test_the_answer_history_keeps_its_newest_tokens_within_its_bound(monkeypatch):
    monkeypatch.setattr(answer_history, "MAX_TOKENS", 4000)
    history, answers = answer_history.AnswerHistory(), np.random.default_rng(0).integers(300, 10**5, (30, 400)).tolist()
    tracemalloc.start()
    for answer in answers:
        history.add("owner", [1, 2, 3], answer)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 4000 * answer_history.BYTES_PER_TOKEN
    found = [[text[end] for text, end in history.find("owner", answer[:50])] for answer in answers]
    assert found == [[]] * 21 + [[answer[50]] for answer in answers[21:]]
    assert history.find("another owner", answers[-1][:50]) == []
    history.add("owner", [1], list(range(10_000)))
    assert [text[end] for text, end in history.find("owner", range(9000))] == [9000]
