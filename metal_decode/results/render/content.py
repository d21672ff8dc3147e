"""A report's content as plain text and tables, shared by the terminal, Markdown and HTML output."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from metal_decode.results.assess import threads_differ
from metal_decode.results.comparison import PHASES
from metal_decode.results.record import Arm, Record
from metal_decode.results.regression import Gate
from metal_decode.results.render import gate as gate_view
from metal_decode.results.render import headline, legend, tables
from metal_decode.results.render.tables import Table, sanitize, show


@dataclass(frozen=True)
class Section:
    """The part of a report that covers one record."""

    title: str
    headline: str
    thread_asymmetry: str
    threads_differ: bool
    tables: list[Table]
    caveats: list[tuple[str, list[str]]]
    facts: list[str]
    commands: list[str]


@dataclass(frozen=True)
class Overview:
    title: str
    headline: str
    table: Table


@dataclass(frozen=True)
class ReportContent:
    title: str | None  # The user's own.
    gate: gate_view.GateSection | None
    overview: Overview | None  # None if there is only one record.
    sections: list[Section]
    key: list[tuple[str, str]]


def _listed(option: str, values: Sequence[object], default: object = None) -> str:
    unique = list(dict.fromkeys(values))
    return "" if unique in ([], [default]) else f"{option} {','.join(map(str, unique))}"


# Settings that may distinguish two runs of one model, the most informative first.
_FACETS: tuple[Callable[[Record], str], ...] = (
    lambda r: _listed("against", [arm.engine for arm in r.arms if not arm.is_ours]) or "alone",
    lambda r: _listed("prompts:", [arm.prompts.partition(" (")[0] for arm in r.arms if arm.prompts]),
    lambda r: _listed("width", [arm.width for arm in r.arms], 1),
    lambda r: _listed("depth", [arm.depth for arm in r.arms], 0),
    lambda r: _listed("prefill of", [arm.n_prompt for arm in r.arms if arm.n_prompt]),
    lambda r: _listed("-t", [arm.threads for arm in r.arms]),
    lambda r: _listed("kernels", [arm.kernels for arm in r.arms if arm.is_ours]),
    lambda r: _listed("mode", [arm.mode for arm in r.arms], "sync"),
    lambda r: _listed("-n", [arm.n_gen for arm in r.arms if arm.n_gen]),
    lambda r: f"file {r.model.sha256[:8]}" if r.model.sha256 else "",
    lambda r: f"commit {r.host.commit}" if r.host.commit else "",
    lambda r: r.created or "",
)


def _one_chip(records: Sequence[Record]) -> bool:
    return len({record.host.name for record in records}) == 1


def headings(records: Sequence[Record]) -> list[str]:
    """Name each record by its model. Where names collide, append the settings that differ, or failing that a number."""
    has_chip = len(records) == 1 or not _one_chip(records)
    names = [headline.model_name(record) + (f" on {record.host.name}" if has_chip else "") for record in records]
    for facet in _FACETS:
        pairs = list(zip(names, map(facet, records), strict=True))
        n_variants = Counter(name for name, _ in set(pairs))
        names = [f"{name}, {setting}" if setting and n_variants[name] > 1 else name for name, setting in pairs]
    return [sanitize(f"{n} #{names[: i + 1].count(n)}" if names.count(n) > 1 else n) for i, n in enumerate(names)]


def _facts(record: Record) -> list[str]:
    model, host = record.model, record.host
    about_model = [
        model.file,
        model.weight_bytes_per_token and f"{model.weight_bytes_per_token:,} weight bytes a token",
        model.macs_per_token and f"{model.macs_per_token:,} MACs a token",
        model.sha256 and f"sha256 {model.sha256[:16]}",
    ]
    read_interval = " (95% interval {:.1f} to {:.1f})".format(*host.read_interval) if host.read_interval else ""
    about_host = [
        host.name,
        host.cores and f"{host.cores} cores",
        host.memory_bytes and f"{host.memory_bytes / 2**30:.0f} GiB",
        host.system,
        host.read_gb_per_s and f"measured read bandwidth {host.read_gb_per_s:.1f} GB/s{read_interval}",
        host.peak_gb_per_s and f"peak {host.peak_gb_per_s:.0f} GB/s",
    ]
    versions = [f"{name} {version}" for name, version in host.versions.items()]
    drafts = [f"{arm.draft} (sha256 {arm.draft_sha256[:16]})" for arm in record.arms if arm.draft_sha256]
    lines: dict[str, Sequence[object]] = {
        "Model": about_model,
        "Host": about_host,
        "Versions": [*versions, host.commit and f"commit {host.commit}"],
        "Prompts": list(dict.fromkeys(arm.prompts for arm in record.arms)),
        "Drafts": list(dict.fromkeys(drafts)),
        "Rounds": [record.precision and record.precision.summary],
        "Date": [record.created],
    }
    facts = [f"{name}: {', '.join(str(part) for part in parts if part)}" for name, parts in lines.items() if any(parts)]
    return facts + list(dict.fromkeys(map(_how_it_ran, record.arms)))


def _how_it_ran(arm: Arm) -> str:
    if arm.checked or arm.unchecked:
        parts = {"checked": arm.checked, "not checked": arm.unchecked}
        lists = [f"{name}: {', '.join(items)}" for name, items in parts.items() if items]
        return f"{arm.label}: {'; '.join(filter(None, [arm.detail, *lists]))}"
    settings = " ".join([arm.detail, *arm.other_settings]).strip()
    detail = f" ({settings})" if settings else ""
    text = f"{arm.label or arm.engine}: {arm.kernels} kernels{detail}, {arm.cache_type} cache"
    if not arm.checks:
        return text
    worst = max(arm.checks, key=lambda check: (not check.passed, check.error or 0))
    passed = sum(check.passed for check in arm.checks)
    errors = f"largest error {show(worst.error, '.1e')}, limit {worst.tolerance:.0e}"
    return f"{text}; {passed} of {len(arm.checks)} checks against reference passed ({errors})"


def _section(record: Record, title: str) -> Section:
    commands = [record.command, *(arm.command for arm in record.arms)]
    return Section(
        title=title,
        headline=sanitize(headline.of_record(record)),
        thread_asymmetry=sanitize(record.thread_asymmetry),
        threads_differ=threads_differ(record.arms),
        tables=tables.of_record(record),
        caveats=[(kind, list(map(sanitize, lines))) for kind, lines in legend.caveats(record)],
        facts=[sanitize(fact) for fact in _facts(record)],
        commands=list(dict.fromkeys(sanitize(shlex.join(command)) for command in commands if command)),
    )


def _overview(records: Sequence[Record], titles: Sequence[str]) -> Overview:
    rows = []
    for record, title in zip(records, titles, strict=True):
        for index in headline.leading_arms(record):
            decode, prefill = (headline.worst(record, phase, index) for phase in PHASES[:2])
            rows.append(tables.OverviewRow(title, record, record.arms[index], decode, prefill))
    title = f"{len(records)} runs" + (f" on {sanitize(records[0].host.name)}" if _one_chip(records) else "")
    return Overview(title, sanitize(headline.of_records(records)), tables.across(rows))


def content(records: Sequence[Record], gate: Gate | None = None, title: str | None = None) -> ReportContent:
    titles = headings(records)
    sections = [_section(record, heading) for record, heading in zip(records, titles, strict=True)]
    overview = _overview(records, titles) if len(records) > 1 else None
    gate_section = gate_view.section(gate) if gate else None
    shown = [*(gate_section.tables if gate_section else []), *([overview.table] if overview else [])]
    shown += (table for section in sections for table in section.tables)
    names = (arm.series for record in records for arm in record.arms)
    key = legend.key([*(header for table in shown for header in table.headers), *names])
    return ReportContent(title and sanitize(title), gate_section, overview, sections, key)
