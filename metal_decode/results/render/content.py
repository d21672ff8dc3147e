"""What a report says, as plain text and tables. The terminal, Markdown and HTML all show this."""

import shlex
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from metal_decode.results.record import Arm, Comparison, Gains, Printed, Record

_Item = TypeVar("_Item")
_ABSENT = "-"


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    notes: list[str]


@dataclass(frozen=True)
class Content:
    title: str
    facts: list[str]
    thread_asymmetry: str
    tables: list[Table]
    warnings: list[str]
    commands: list[str]


def plain(text: object) -> str:
    """Text from a file, on one line and without anything that a terminal would obey."""
    return "".join(" " if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c for c in str(text))


def show(value: float | None, form: str, scale: float = 1.0) -> str:
    return _ABSENT if value is None else format(value * scale, form)


def _within(value: float | None, interval: tuple[float, float] | None, scale: float = 1.0) -> str:
    ends = " ({:.2f} to {:.2f})".format(*(scale * end for end in interval)) if interval else ""
    return show(value, ".2f", scale) + ends


def _table(
    title: str,
    items: Sequence[_Item],
    columns: dict[str, Callable[[_Item], object]],
    notes: Sequence[str] = (),
) -> Table:
    """Columns with nothing in them are left out."""
    cells = {header: [plain(cell(item)) for item in items] for header, cell in columns.items()}
    filled = {header: column for header, column in cells.items() if set(column) != {_ABSENT}}
    rows = [list(row) for row in zip(*filled.values(), strict=True)]
    return Table(title, list(filled), rows, [plain(note) for note in dict.fromkeys(notes)])


def _device(arm: Arm) -> str:
    return arm.device.upper() + f", {arm.threads} thr" * bool(arm.threads)


def _decode(arms: Sequence[Arm]) -> Table:
    columns: dict[str, Callable[[Arm], object]] = {
        "arm": lambda a: a.title,
        "device": _device,
        "tokens": lambda a: f"{a.n_gen} x {len(a.samples_ns)}",
        "ms/token": lambda a: show(a.ms_per_token, ".3f"),
        "tokens/s": lambda a: show(a.tokens_per_s, ".2f"),
        "CoV": lambda a: show(a.cov, ".2%"),
        "GB/s": lambda a: show(a.gb_per_s, ".1f"),
        "GMAC/s": lambda a: show(a.gmac_per_s, ".1f"),
        "of read": lambda a: show(a.read_bandwidth_share, ".0%"),
        "of peak": lambda a: show(a.peak_bandwidth_share, ".0%"),
        "streamed MB": lambda a: show(a.streamed_bytes_per_token, ",.1f", 1e-6),
    }
    return _table("Decode", [arm for arm in arms if arm.samples_ns and not arm.answers], columns)


def _passes(arms: Sequence[Arm]) -> Table:
    from metal_decode.results import stats  # It imports NumPy, which the commands that only print do without.

    def cost(arm: Arm) -> str:
        steps = [a for a in arms if (a.label, a.mode, a.depth, a.width) == (arm.label, arm.mode, arm.depth, 1)]
        if not (steps and steps[0].samples_ns and steps[0].rounds == arm.rounds):
            return _ABSENT
        each = stats.paired_speedup(steps[0], arm, "decode")  # The widths take turns, so repetitions pair up too.
        return _within(each.value, each.interval, arm.width)

    columns: dict[str, Callable[[Arm], object]] = {
        "arm": lambda a: a.title,
        "ms/pass": lambda a: show(a.ms_per_token, ".3f", a.width),
        "in single steps (95% interval)": cost,
    }
    return _table("Passes", [arm for arm in arms if arm.width > 1 and arm.samples_ns], columns)


def _speculation(title: str, rows: Sequence[tuple[Arm, str, Arm | Gains]]) -> Table:
    columns: dict[str, Callable[[tuple[Arm, str, Arm | Gains]], object]] = {
        "arm": lambda row: row[0].title,
        "category": lambda row: row[1],
        "answers": lambda row: sum(row[1] in (_ABSENT, answer.category) for answer in row[0].answers),
        "plain ms/token": lambda row: show(row[2].plain_ms_per_token, ".3f"),
        "ms/token": lambda row: show(row[2].ms_per_token, ".3f"),
        "tokens/pass": lambda row: show(row[2].tokens_per_pass, ".2f"),
        "over plain (95% interval)": lambda row: _within(row[2].speedup_over_plain, row[2].speedup_interval),
        "same tokens": lambda row: "yes" if row[2].same_tokens else "NO",
    }
    return _table(title, rows, columns)


def _answers(arms: Sequence[Arm]) -> list[Table]:
    categories = [
        (arm, name, gains)
        for arm in arms
        for name, gains in arm.categories.items()
        if len(arm.categories) > 1 and (arm.is_ours or arm.draft != "off")
    ]
    overall = [(arm, _ABSENT, arm) for arm in arms if arm.answers]
    return [_speculation("Speculation", overall), _speculation("Speculation by category", categories)]


def _prefill(arms: Sequence[Arm]) -> Table:
    columns: dict[str, Callable[[Arm], object]] = {
        "arm": lambda a: a.title,
        "prompt": lambda a: f"{a.n_prompt} x {len(a.prefill_samples_ns)}",
        "tokens/s": lambda a: show(a.prefill_tokens_per_s, ".1f"),
        "ms to first token": lambda a: show(a.first_token_ms, ".1f"),
    }
    return _table("Prefill", [arm for arm in arms if arm.prefill_samples_ns], columns)


def _printed(arms: Sequence[Arm]) -> Table:
    columns: dict[str, Callable[[tuple[Arm, Printed]], object]] = {
        "arm": lambda row: row[0].title,
        "device": lambda row: _device(row[0]),
        "test": lambda row: row[1].test,
        "tokens/s": lambda row: f"{row[1].tokens_per_s:.2f} ± {row[1].deviation:.2f}",
    }
    return _table("As llama-bench printed it", [(arm, test) for arm in arms for test in arm.printed], columns)


def _steps(arms: Sequence[Arm]) -> Table:
    ours = [arm for arm in arms if arm.is_ours and arm.steps]
    device = "GPU" if all(arm.device == "gpu" for arm in ours) else "CPU kernels"
    columns: dict[str, Callable[[Arm], object]] = {
        "arm": lambda a: a.title,
        "p50 ms": lambda a: show(a.step_p50_ms, ".3f"),
        "p99 ms": lambda a: show(a.step_p99_ms, ".3f"),
        "step CoV": lambda a: show(a.step_cov, ".2%"),
        "orchestration ms (CoV)": lambda a: f"{show(a.orchestration_ms, '.3f')} ({show(a.orchestration_cov, '.1%')})",
        f"{device} ms (CoV)": lambda a: f"{show(a.device_ms, '.3f')} ({show(a.device_cov, '.1%')})",
        "GPU counter ms": lambda a: show(a.gpu_counter_ms, ".3f"),
        "KV MB": lambda a: show(a.kv_bytes_per_token, ",.1f", 1e-6),
        "peak MB": lambda a: show(a.peak_memory_bytes, ",.0f", 1e-6),
    }
    return _table("Each step", ours, columns, [f"Device time: {arm.device_time_source}." for arm in ours])


def verdict_text(pair: Comparison) -> str:
    return pair.verdict + ("" if pair.interleaved else " (not interleaved)")


def _comparisons(record: Record) -> Table:
    def valid(cell: Callable[[Comparison], str]) -> Callable[[Comparison], str]:
        return lambda pair: _ABSENT if pair.verdict == "invalid" else cell(pair)

    def ours(figure: Callable[[Arm], float | None]) -> Callable[[Comparison], str]:
        return valid(lambda pair: show(figure(record.arms[pair.arm]) if pair.phase == "decode" else None, ".3f"))

    columns: dict[str, Callable[[Comparison], object]] = {
        "against": lambda c: record.arms[c.peer].title,
        "our draft": lambda c: record.arms[c.arm].draft or _ABSENT,
        "phase": lambda c: c.phase,
        "speed-up": valid(lambda c: f"{c.speedup:.3f}x"),
        "95% interval": valid(lambda c: "{:.3f} to {:.3f}".format(*c.interval) if c.interval else _ABSENT),
        "verdict": verdict_text,
        "our device ms": ours(lambda a: a.device_ms),
        "our orchestration ms": ours(lambda a: a.orchestration_ms),
    }
    return _table("metal-decode against each peer", record.comparisons, columns)


def _facts(record: Record) -> list[str]:
    model, host = record.model, record.host
    about_model = [
        model.file,
        model.weight_bytes_per_token and f"{model.weight_bytes_per_token:,} weight bytes a token",
        model.macs_per_token and f"{model.macs_per_token:,} MACs a token",
        model.sha256 and f"sha256 {model.sha256[:16]}",
    ]
    about_host = [
        host.chip,
        host.cores and f"{host.cores} cores",
        host.memory_bytes and f"{host.memory_bytes / 2**30:.0f} GiB",
        host.system,
        host.read_gb_per_s and f"measured read bandwidth {host.read_gb_per_s:.1f} GB/s",
        host.peak_gb_per_s and f"peak {host.peak_gb_per_s:.0f} GB/s",
    ]
    versions = [
        *(f"{name} {version}" for name, version in host.versions.items()),
        host.commit and f"commit {host.commit}",
    ]
    lines: dict[str, Sequence[object]] = {
        "Model": about_model,
        "Host": about_host,
        "Versions": versions,
        "Prompts": list(dict.fromkeys(arm.prompts for arm in record.arms)),
        "Drafts": list(
            dict.fromkeys(a.draft_sha256 and f"{a.draft} (sha256 {a.draft_sha256[:16]})" for a in record.arms)
        ),
        "Date": [record.created],
    }
    facts = [f"{name}: {', '.join(str(part) for part in parts if part)}" for name, parts in lines.items() if any(parts)]
    return facts + list(dict.fromkeys(map(_how_it_ran, record.arms)))


def _how_it_ran(arm: Arm) -> str:
    settings = " ".join([arm.detail, *arm.other_settings]).strip()
    detail = f" ({settings})" if settings else ""
    text = f"{arm.label or arm.engine}: {arm.kernels} kernels{detail}, {arm.cache_type} cache"
    if not arm.checks:
        return text
    worst = max(arm.checks, key=lambda check: (not check.passed, check.error or 0))
    passed = sum(check.passed for check in arm.checks)
    errors = f"largest error {show(worst.error, '.1e')}, limit {worst.tolerance:.0e}"
    return f"{text}; {passed} of {len(arm.checks)} checks against reference passed ({errors})"


def content(record: Record) -> Content:
    tables = [
        _decode(record.arms),
        _passes(record.arms),
        *_answers(record.arms),
        _prefill(record.arms),
        _printed(record.arms),
        _comparisons(record),
        _steps(record.arms),
    ]
    commands = [record.command, *(arm.command for arm in record.arms)]
    weights = " (synthetic weights)" if record.model.synthetic else ""
    return Content(
        title=plain(f"{record.model.name}{weights} on {record.host.chip}"),
        facts=[plain(fact) for fact in _facts(record)],
        thread_asymmetry=plain(record.thread_asymmetry),
        tables=[table for table in tables if table.rows],
        warnings=[plain(warning.message) for warning in record.warnings],
        commands=list(dict.fromkeys(plain(shlex.join(command)) for command in commands if command)),
    )
