"""A report can be published as it is."""

import csv
import io
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from metal_decode.results.assess import assess
from metal_decode.results.render import render
from metal_decode.utils.diagnostics import Notice
from tests.records import HOST, OPENCHAT, arm, record

PREFILL = {"n_prompt": 8, "prefill_samples_ns": [10**6, 10**6 + 9, 10**6 + 5]}


def compared(ms=10.0, **changes):
    peers = [
        arm([20, 26, 20], "llama-bench", label="slow", **PREFILL),
        arm([15, 15.3, 14.7], "llama-bench", label="best"),
    ]
    return replace(record(arm([ms, 1.01 * ms, 0.99 * ms], **PREFILL), *peers), **changes)


def test_the_page_opens_with_the_result_against_the_best_peer_and_keeps_its_order():
    page = render([compared()], "html")
    marks = ["1.50 times as fast as best (95% interval 1.46 to 1.54)", "Decode speed", "Thread-count", "<table>"]
    places = [page.index(mark) for mark in (*marks, "Prefill speed", "<h3>Key", "<h3>Caveats", "<h3>What ran")]
    assert places == sorted(places)
    assert marks[0] in render([compared()], "md").splitlines()[2]


@pytest.mark.parametrize(
    ("peer", "said"),
    [
        ([arm([10, 12, 8], "peer")], "no clear difference"),
        ([arm([20, 20, 20], "peer", depth=5)], "at 100.00 tokens/s (95% interval 100.00 to 100.00); no comparison"),
        ([arm([20, 20, 20], "peer", rounds=[])], "not interleaved"),
        ([arm([20, 20, 20], "peer"), arm([9, 9, 9], "peer", threads=1, control=True)], "0.90 times"),
    ],
)
def test_the_sentence_claims_no_more_than_was_shown(peer, said):
    assert said in render([record(arm([10, 10, 10]), *peer)], "md").splitlines()[2]


@pytest.mark.parametrize(("threads", "is_prominent"), [(8, True), (1, False)])
def test_the_thread_statement_is_always_there_and_prominent_when_the_counts_differ(threads, is_prominent):
    result = [record(arm([10, 11]), arm([10, 11], "llama-bench", threads=threads))]
    page, text = render(result, "html"), render(result, "md")
    assert ("Thread-count asymmetry" in page, "Thread-count asymmetry" in text) == (True, True)
    assert ('class="asymmetry"' in page, "> **Thread-count" in text) == (is_prominent, is_prominent)


def test_caveats_are_grouped_and_give_the_reader_no_orders():
    noisy = [[10, 15, 20, 25], [20, 30, 40, 50]]
    peer = arm(noisy[1], "llama-bench", device="cpu", missing_instructions=["AVX2"], pinned=False, build="abc")
    stored = [Notice("battery", "This Mac is on battery power. Plug it in."), Notice("new", "It is odd. Mend it.")]
    text = render([assess(replace(OPENCHAT, synthetic=True), HOST, [arm(noisy[0]), peer], stored)], "md")
    caveats = text[text.index("### Caveats") : text.index("### What ran")]
    kinds = ["The comparison", "The other engine", "The model", "The machine", "Noise", "Our engine"]
    assert re.findall(r"^\*\*(.*)\*\*$", caveats, re.MULTILINE) == kinds
    assert caveats.count("varied by more than 5% in 2 of 2 timings") == 1
    assert not re.search(r"(?i)\b(say so|run again|close|plug|mend|build it|raise|use)\b", caveats)


def test_a_run_that_got_faster_is_not_told_to_cool_down():
    rising = [17.0, 17.3, 17.6, 18.0, 18.3, 18.6]
    assert ["cool" in record(arm(times)).warnings[0].message for times in (rising, rising[::-1])] == [True, False]


@pytest.mark.slow
def test_several_records_open_with_one_table_and_chart_under_headings_that_differ():
    deep = record(arm([30, 31], depth=512))
    records = [compared(created="2026-01-01"), compared(5.0, created="2026-01-02"), deep, deep]
    text, page = render(records, "md"), render(records, "html")
    headings = re.findall(r"^## (.*)", text, re.MULTILINE)
    assert (len(set(headings)), "against llama-bench" in headings[1], "2026-01-02" in headings[2]) == (5, True, True)
    opening = text[: text.index(f"## {headings[1]}")]
    assert "from 1.50 (95% interval 1.46 to 1.54) to 3.00" in opening
    assert all(f"| {heading} |" in opening for heading in headings[1:])
    (_, _, speeds, _) = re.findall(r"<svg.*?</svg>", page[: page.index("</section>")], re.DOTALL)
    assert all(speed in "".join(ElementTree.fromstring(speeds).itertext()) for speed in ("100", "200", "32.79"))


def test_a_csv_row_says_when_and_what():
    result = compared(created="2026-01-01", model=replace(OPENCHAT, sha256="ab" * 32))
    row = next(csv.DictReader(io.StringIO(render([result], "csv"))))
    assert (row["date"], row["sha256"], row["rounds"]) == ("2026-01-01", "ab" * 32, "3")


def test_a_sentence_tells_of_a_loss_of_what_it_leaves_out_and_never_quotes_a_peers_speed_as_ours():
    def sentence(*records):
        return render(records, "md").splitlines()[2]

    ours, unlike = arm([10, 10]), arm([2, 2], "other", depth=5)
    lost, invalid = record(ours, arm([5, 5], "peer"), unlike), record(ours, unlike)
    assert "1 invalid comparison is left out" in sentence(lost)
    assert all(part in sentence(lost, invalid) for part in ("1 of 2 runs", " 0.50 ", "2 invalid comparisons"))
    assert ("100.00" in sentence(invalid, invalid), "500" in sentence(invalid, invalid)) == (True, False)
    assert "the first of 2 settings" in sentence(record(ours, arm([20, 20], depth=9)))
