"""A report names a loss as plainly as a win."""

import re
from dataclasses import replace

import pytest

from metal_decode.results.assess import assess
from metal_decode.results.record import Answer
from metal_decode.results.render import headline, render
from tests.records import HOST, OPENCHAT, arm, record


def steady(ms):
    return [ms, 1.001 * ms, 0.999 * ms]


def prefill(ms):
    return {"n_prompt": 64, "prefill_samples_ns": [round(each * 1e6) for each in steady(ms)]}


MIXED = record(arm(steady(10), **prefill(100)), arm(steady(18.3), "llama-bench", **prefill(61)))


def test_a_prefill_that_loses_is_in_the_headline_beside_a_decode_that_wins():
    for text in (headline.of_record(MIXED), headline.of_records([MIXED, MIXED])):
        assert re.search(r"decodes .*1\.83 .*95% interval.*faster.* prefills .*0\.61 .*95% interval.*slower", text)


def test_the_one_thread_control_counts_when_it_beats_us():
    peers = arm(steady(22), "llama-bench"), arm(steady(18), "llama-bench", threads=1, control=True, label="control")
    assert re.search(r"0\.90 times as fast as control .*slower", headline.of_record(record(arm(steady(20)), *peers)))


@pytest.mark.slow
def test_the_overviews_table_and_first_chart_show_the_loss():
    assert "| 0.61 (0.61 to 0.61) | slower |" in render([MIXED, MIXED], "md")
    assert "prefill, against llama-bench, slower" in render([MIXED, MIXED], "html").partition("</svg>")[0]


def test_the_overviews_title_stays_text():
    marked = assess(OPENCHAT, replace(HOST, chip="<img src=x>"), MIXED.arms)
    assert "<img" not in render([marked, marked], "md")


def test_a_loss_to_the_other_install_is_not_hidden_by_a_win_over_llama_bench():
    peers = arm(steady(15), "llama-bench"), arm(steady(5), control=True, build="abc", label="old")
    assert "0.50 times as fast as old" in headline.of_record(record(arm(steady(10)), *peers))


def test_a_drafter_that_loses_is_in_the_headline():
    def drafting(name, ms):
        counts = {"tokens": 32, "passes": 32, "drafted": 0, "accepted": 0, "plain_tokens": 32, "plain_ns": 320_000_000}
        answers = [Answer(prompt=index, category="c", same_tokens=True, **counts) for index in range(3)]
        return arm(steady(ms), mode="speculative", draft=name, answers=answers, rounds=[])

    text = headline.of_record(record(arm(steady(10)), drafting("good", 5), drafting("bad", 20)))
    assert re.search(r"draft bad.* 0\.50 times as fast as without drafts .*which is slower", text)
