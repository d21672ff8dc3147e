"""The short Markdown report, for a pull request or a post: the conclusion, and one table in llama-bench's columns."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from metal_decode.results import stats
from metal_decode.results.comparison import PHASES
from metal_decode.results.record import OURS, Arm, Comparison, Phase, Record
from metal_decode.results.regression import Gate
from metal_decode.results.render import headline, seal
from metal_decode.results.render.content import content
from metal_decode.results.render.markdown import escape, grid
from metal_decode.results.render.tables import ABSENT, Columns, build, show, verdict_text, with_interval


class _Test(NamedTuple):
    record: Record
    arm: Arm
    phase: Phase
    pairs: list[Comparison]  # Our arms against this one.


def _tests(record: Record) -> Iterator[_Test]:
    for phase in ("prefill", "cached prefill", "decode", "throughput"):  # llama-bench lists pp before tg.
        for index, arm in sorted(enumerate(record.arms), key=lambda item: item[1].depth):
            if arm.samples(phase):
                yield _Test(record, arm, phase, [c for c in record.comparisons if (c.peer, c.phase) == (index, phase)])


def _speed(test: _Test) -> str:
    """Give the mean and the standard deviation, as llama-bench does."""
    estimate, unit = stats.figure(test.arm, test.phase)
    cov = None if test.arm.answers or test.arm.requests else stats.cov(test.arm.samples(test.phase))
    if unit.startswith("ms"):
        return f"{estimate.value:,.0f} ms"
    return f"{estimate.value:.2f}" + ("" if cov is None else f" ± {cov * estimate.value:.2f}")


def _verdict(test: _Test, pair: Comparison) -> str:
    if pair.reason:
        return f"invalid: {pair.reason}"
    draft = f" with draft {test.record.arms[pair.arm].draft}" if test.pairs[1:] else ""
    verdict = verdict_text(pair) if pair.verdict == "inconclusive" else f"{OURS} is {verdict_text(pair)}"
    return f"{with_interval(pair.speedup, pair.interval)}{draft}: {verdict}"


def _of_decode(test: _Test, value: float | None, spec: str) -> str:
    return show(value if test.phase == PHASES[0] else None, spec)


_COLUMNS: Columns[_Test] = {
    "model": lambda t: (t.arm.peer_model or t.record.model).name,
    "size": lambda t: (
        f"{size / 2**30:.2f} GiB" if (size := (t.arm.peer_model or t.record.model).tensor_bytes) else ABSENT
    ),
    "params": lambda t: (
        headline.parameters_text(n) if (n := (t.arm.peer_model or t.record.model).parameters) else ABSENT
    ),
    "engine": lambda t: t.arm.series,
    "backend": lambda t: t.arm.device.upper(),
    "threads": lambda t: t.arm.threads or ABSENT,
    "test": lambda t: t.arm.test(t.phase),
    "t/s": _speed,
    "ms/token": lambda t: _of_decode(t, t.arm.ms_per_token, ".2f"),
    "GB/s": lambda t: _of_decode(t, t.arm.gb_per_s, ".1f"),
    "CoV": lambda t: _of_decode(t, t.arm.cov, ".1%"),
    f"{OURS}'s speed-up (95% interval)": lambda t: "; ".join(_verdict(t, pair) for pair in t.pairs) or ABSENT,
}


def render(records: Sequence[Record], gate: Gate | None, title: str | None) -> str:
    report = content(records, gate, title)
    main = report.overview or report.sections[0]
    opening = [f"**{escape(report.title or main.title)}.**", escape(main.headline)]
    if report.gate:
        opening[:0] = [f"**{report.gate.title}.**", escape(report.gate.headline)]
    table = build("", [test for record in records for test in _tests(record)], _COLUMNS)
    closing = []
    for section in report.sections:
        caveats = (line for _, texts in section.caveats for line in texts if " is invalid: " not in line)
        text = " ".join([section.thread_asymmetry, *caveats])  # The table has the reasons for invalid pairs.
        closing.append(f"In the run of {section.title}: {text}" if report.overview else text)
    closing += [f"The build of {OURS} is {record.host.build}." for record in records if record.host.build]
    blocks = [" ".join(opening), grid(table) if table.rows else "", escape(" ".join(dict.fromkeys(closing)))]
    return seal.sealed("\n\n".join(filter(None, blocks)) + "\n")
