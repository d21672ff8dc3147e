"""A report's tables, as plain text cells."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from operator import attrgetter
from typing import NamedTuple, TypeVar

from metal_decode.results.record import OURS, UNKNOWN, Arm, Comparison, Gains, Printed, Rank, Record

_Item = TypeVar("_Item")
Columns = dict[str, Callable[[_Item], object]]  # Maps each header to the function that gives an item's cell.
_GainsRow = tuple[Arm, str, Arm | Gains]  # An arm, a category of prompts, and its figures in that category.
ABSENT = "-"


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    notes: list[str]


def sanitize(text: object) -> str:
    """Replace line breaks and control characters with spaces, so that text from a file cannot control a terminal."""
    return "".join(" " if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c for c in str(text))


def show(value: float | None, spec: str, scale: float = 1.0) -> str:
    return ABSENT if value is None else format(value * scale, spec)


def show_share(share: float | None) -> str:
    """A share above 1 is no figure to quote: the weights stayed in a cache, or the bandwidth probe read too low."""
    return "over 100%" if share and share > 1 else show(share, ".0%")


def with_interval(value: float | None, interval: tuple[float, float] | None, scale: float = 1.0) -> str:
    ends = " ({:.2f} to {:.2f})".format(*(scale * end for end in interval)) if interval else ""
    return show(value, ".2f", scale) + ends


def build(title: str, items: Sequence[_Item], columns: Columns[_Item], notes: Sequence[str] = ()) -> Table:
    """Build a table with one row for each item. Empty columns are left out."""
    cells = {header: [sanitize(cell(item)) for item in items] for header, cell in columns.items()}
    filled = {header: column for header, column in cells.items() if set(column) != {ABSENT}}
    rows = [list(row) for row in zip(*filled.values(), strict=True)]
    return Table(title, list(filled), rows, [sanitize(note) for note in dict.fromkeys(notes)])


def device_text(arm: Arm) -> str:
    return ("unknown device" if arm.device == UNKNOWN else arm.device.upper()) + (
        f", {arm.threads} thread{'s' * (arm.threads > 1)}" if arm.threads else ""
    )


def _decode(arms: Sequence[Arm]) -> Table:
    columns: Columns[Arm] = {
        "engine": lambda a: a.series,
        "test": lambda a: a.test("decode"),
        "device": device_text,
        "repetitions": lambda a: len(a.samples_ns),
        "ms/token": lambda a: show(a.ms_per_token, ".3f"),
        "tokens/s": lambda a: show(a.tokens_per_s, ".2f"),
        "CoV": lambda a: show(a.cov, ".2%"),
        "GB/s": lambda a: show(a.gb_per_s, ".1f"),
        "GMAC/s": lambda a: show(a.gmac_per_s, ".1f"),
        "share of memory bandwidth": lambda a: show_share(a.read_bandwidth_share),
        "share of peak bandwidth": lambda a: show_share(a.peak_bandwidth_share),
        "MB read per token": lambda a: show(a.streamed_bytes_per_token, ",.1f", 1e-6),
    }
    return build("Decode", [arm for arm in arms if arm.samples_ns and not (arm.answers or arm.requests)], columns)


def _passes(arms: Sequence[Arm]) -> Table:
    from metal_decode.results import stats  # It imports NumPy, which commands that only print should not load.

    setting = attrgetter("engine", "control", "threads", "mode", "depth")

    def cost(arm: Arm) -> str:
        """Return the time of one of the arm's forward passes, in units of a single-token step."""
        alike = (a for a in arms if setting(a) == setting(arm) and a.width == 1)
        single = next((a for a in alike if a.n_gen + -a.n_gen % arm.width == arm.n_gen), None)
        if not (single and single.samples_ns and single.rounds == arm.rounds):
            return ABSENT
        ratio = stats.paired_speedup(single, arm, "decode")  # The widths take turns, so repetitions pair up too.
        return with_interval(ratio.value, ratio.interval, arm.width)

    columns: Columns[Arm] = {
        "engine": lambda a: a.title,
        "ms/pass": lambda a: show(a.ms_per_token, ".3f", a.width),
        "in single steps (95% interval)": cost,
    }
    return build("Passes", [arm for arm in arms if arm.width > 1 and arm.samples_ns], columns)


def _speculation(arms: Sequence[Arm]) -> list[Table]:
    columns: Columns[_GainsRow] = {
        "engine": lambda row: row[0].title,
        "category": lambda row: row[1],
        "answers": lambda row: sum(row[1] in (ABSENT, answer.category) for answer in row[0].answers),
        "plain ms/token": lambda row: show(row[2].plain_ms_per_token, ".3f"),
        "ms/token": lambda row: show(row[2].ms_per_token, ".3f"),
        "tokens/pass": lambda row: show(row[2].tokens_per_pass, ".2f"),
        "over plain (95% interval)": lambda row: with_interval(row[2].speedup_over_plain, row[2].speedup_interval),
        "same tokens": lambda row: "yes" if row[2].same_tokens else "NO",
    }
    categories: list[_GainsRow] = [
        (arm, name, gains)
        for arm in arms
        for name, gains in arm.categories.items()
        if len(arm.categories) > 1 and (arm.is_ours or arm.draft != "off")
    ]
    overall: list[_GainsRow] = [(arm, ABSENT, arm) for arm in arms if arm.answers]
    return [build("Speculation", overall, columns), build("Speculation by category", categories, columns)]


def _servers(arms: Sequence[Arm]) -> list[Table]:
    def mean_prompt(arm: Arm) -> str:
        counts = [request.prompt_tokens for request in arm.requests if request.prompt_tokens]
        return show(sum(counts) / len(counts) if counts else None, ",.0f")

    def same_text(when: str) -> Callable[[Arm], str]:
        return lambda arm: {True: "yes", False: "NO", None: ABSENT}[getattr(arm.reproducible, when)]

    speeds: Columns[Arm] = {
        "engine": lambda a: a.title,
        "requests": lambda a: len(a.requests),
        "prompt tokens": mean_prompt,
        "answer tokens": lambda a: show(sum(request.tokens for request in a.requests) / len(a.requests), ".0f"),
        "first token ms": lambda a: show(a.first_token_ms, ",.0f"),
        "warm first token ms": lambda a: show(a.cached_first_token_ms, ",.0f"),
        "cached": lambda a: show(a.cached_share if a.mode == "agent" else None, ".0%"),
        "ms/token": lambda a: show(a.ms_per_token, ".2f"),
        "total tokens/s": lambda a: show(a.total_tokens_per_s, ".1f"),
        "longest gap ms": lambda a: show(a.longest_gap_ms, ",.0f"),
    }
    texts: Columns[Arm] = {"server": lambda a: a.label + (f", draft {a.draft}" if a.draft else "")}
    texts |= {f"same text when {when}": same_text(when) for when in ("repeated", "cached", "concurrent")}
    served = sorted((arm for arm in arms if arm.requests), key=lambda arm: (arm.mode == "agent", arm.concurrency))
    servers = {(arm.label, arm.draft): arm for arm in served if arm.reproducible}
    return [build("Servers", served, speeds), build("Greedy text", list(servers.values()), texts)]


def _prefill(arms: Sequence[Arm]) -> Table:
    columns: Columns[Arm] = {
        "engine": lambda a: a.series,
        "test": lambda a: a.test("prefill"),
        "repetitions": lambda a: len(a.prefill_samples_ns),
        "tokens/s": lambda a: show(a.prefill_tokens_per_s, ".1f"),
        "ms to first token": lambda a: show(a.first_token_ms, ".1f"),
    }
    return build("Prefill", [arm for arm in arms if arm.prefill_samples_ns], columns)


def _printed(arms: Sequence[Arm]) -> Table:
    columns: Columns[tuple[Arm, Printed]] = {
        "engine": lambda row: row[0].title,
        "device": lambda row: device_text(row[0]),
        "test": lambda row: row[1].test,
        "tokens/s": lambda row: f"{row[1].tokens_per_s:.2f} ± {row[1].deviation:.2f}",
    }
    return build("As llama-bench printed it", [(arm, test) for arm in arms for test in arm.printed], columns)


def _steps(arms: Sequence[Arm]) -> Table:
    ours = [arm for arm in arms if arm.is_ours and arm.steps]
    device = "GPU" if all(arm.device == "gpu" for arm in ours) else "CPU kernels"
    columns: Columns[Arm] = {
        "engine": lambda a: a.title,
        "p50 ms": lambda a: show(a.step_p50_ms, ".3f"),
        "p99 ms": lambda a: show(a.step_p99_ms, ".3f"),
        "step CoV": lambda a: show(a.step_cov, ".2%"),
        "orchestration ms (CoV)": lambda a: f"{show(a.orchestration_ms, '.3f')} ({show(a.orchestration_cov, '.1%')})",
        f"{device} ms (CoV)": lambda a: f"{show(a.device_ms, '.3f')} ({show(a.device_cov, '.1%')})",
        "GPU counter ms": lambda a: show(a.gpu_counter_ms, ".3f"),
        "KV MB": lambda a: show(a.kv_bytes_per_token, ",.1f", 1e-6),
        "peak MB": lambda a: show(a.peak_memory_bytes, ",.0f", 1e-6),
    }
    return build("Each step", ours, columns, _device_time_notes(ours))


def _device_time_notes(arms: Iterable[Arm]) -> list[str]:
    return [f"Device time: {arm.device_time_source}." for arm in arms if arm.device_time_source]


def _ranks(arms: Sequence[Arm]) -> Table:
    columns: Columns[tuple[Arm, int, Rank]] = {
        "engine": lambda row: row[0].title,
        "rank": lambda row: row[1],
        "layers": lambda row: row[2].layers,
        "kernels": lambda row: row[2].kernels,
        "device ms": lambda row: show(row[2].device_ms, ".3f"),
        "peak MB": lambda row: show(row[2].peak_memory_bytes, ",.0f", 1e-6),
        "ms on the wire, for all": lambda row: show(row[0].wire_ms if row[1] == 0 else None, ".3f"),
    }
    rows = [(arm, number, rank) for arm in arms for number, rank in enumerate(arm.ranks)]
    return build("Ranks", rows, columns, _device_time_notes(arm for arm in arms if arm.ranks))


def verdict_text(pair: Comparison) -> str:
    return pair.verdict + ("" if pair.interleaved or pair.reason else " (not interleaved)")


def _comparisons(record: Record) -> Table:
    def valid(cell: Callable[[Comparison], str]) -> Callable[[Comparison], str]:
        return lambda pair: ABSENT if pair.verdict == "invalid" else cell(pair)

    def ours(figure: Callable[[Arm], float | None]) -> Callable[[Comparison], str]:
        return valid(lambda pair: show(figure(record.arms[pair.arm]) if pair.phase == "decode" else None, ".3f"))

    columns: Columns[Comparison] = {
        "against": lambda c: record.arms[c.peer].series,
        "our draft": lambda c: record.arms[c.arm].draft or ABSENT,
        "test": lambda c: record.arms[c.peer].test(c.phase),
        "speed-up": valid(lambda c: f"{c.speedup:.3f}x"),
        "95% interval": valid(lambda c: "{:.3f} to {:.3f}".format(*c.interval) if c.interval else ABSENT),
        "verdict": verdict_text,
        "reason": lambda c: c.reason or ABSENT,
        "our device ms": ours(lambda a: a.device_ms),
        "our orchestration ms": ours(lambda a: a.orchestration_ms),
    }
    split = (record.arms[c.arm] for c in record.comparisons if c.phase == "decode" and c.verdict != "invalid")
    return build("metal-decode against the other engines", record.comparisons, columns, _device_time_notes(split))


def _engines(record: Record) -> Table:
    arms, our_build = record.arms, record.host.commit or record.host.versions.get(OURS)
    columns: Columns[Arm] = {
        "engine": lambda a: a.title,
        "build": lambda a: a.build or (a.engine == OURS and our_build) or ABSENT,
        "tokens/s": lambda a: show(a.tokens_per_s, ".2f"),
        "KL from reference": lambda a: ABSENT if a.mean_kl is None else f"{a.mean_kl:.1e} ({a.kl_positions} positions)",
        "peak MB": lambda a: show(a.peak_memory_bytes, ",.0f", 1e-6),
    }
    has_peer = any(not arm.is_ours and (arm.mean_kl is not None or arm.peak_memory_bytes) for arm in arms)
    return build("Speed, accuracy and memory", [arm for arm in arms if has_peer and arm.samples_ns], columns)


def of_record(record: Record) -> list[Table]:
    arms = record.arms
    tables = [_comparisons(record), _decode(arms), _passes(arms), *_speculation(arms), *_servers(arms)]
    tables += [_prefill(arms), _printed(arms)]
    return [table for table in (*tables, _engines(record), _steps(arms), _ranks(arms)) if table.rows]


class OverviewRow(NamedTuple):
    """A row of the overview: an arm, and its least favourable valid comparison in each phase."""

    heading: str
    record: Record
    arm: Arm
    decode: Comparison | None
    prefill: Comparison | None


def across(runs: Sequence[OverviewRow]) -> Table:
    from metal_decode.results import stats

    def speed(arm: Arm) -> str:
        return with_interval(*astuple(stats.speed(arm))) if arm.samples_ns else ABSENT

    columns: Columns[OverviewRow] = {
        "run": lambda run: run.heading,
        "engine": lambda run: run.arm.title,
        "tokens/s (95% interval)": lambda run: speed(run.arm),
        "prefill tokens/s": lambda run: show(run.arm.prefill_tokens_per_s, ".1f"),
        "peak MB": lambda run: show(run.arm.peak_memory_bytes, ",.0f", 1e-6),
        "closest rival": lambda run: run.record.arms[run.decode.peer].title if run.decode else ABSENT,
        "speed-up": lambda run: with_interval(run.decode.speedup, run.decode.interval) if run.decode else ABSENT,
        "verdict": lambda run: verdict_text(run.decode) if run.decode else ABSENT,
        "prefill speed-up": lambda run: (
            with_interval(run.prefill.speedup, run.prefill.interval) if run.prefill else ABSENT
        ),
        "prefill verdict": lambda run: verdict_text(run.prefill) if run.prefill else ABSENT,
    }
    return build("All runs", runs, columns)
