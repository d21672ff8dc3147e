"""The Markdown report."""

import re
from collections.abc import Iterable, Iterator, Sequence

from metal_decode.results.record import Record
from metal_decode.results.regression import Gate
from metal_decode.results.render import seal
from metal_decode.results.render.content import Section, content
from metal_decode.results.render.tables import Table

# An underscore inside a word, as in Q4_K_S, is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: str) -> str:
    return _MARKUP.sub(lambda match: {"<": "&lt;", ">": "&gt;"}.get(match[0], "\\" + match[0]), text)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(escape, cells)) + " |"


def grid(table: Table) -> str:
    rule = "| --- |" + " ---: |" * (len(table.headers) - 1)
    return "\n".join([_row(table.headers), rule, *map(_row, table.rows)])


def _table(table: Table) -> Iterator[str]:
    yield f"### {escape(table.title)}"
    yield grid(table)
    yield from map(escape, table.notes)


def _list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escape(line)}" for line in lines)


def _section(section: Section, key: Sequence[str]) -> Iterator[str]:
    yield from (f"## {escape(section.title)}", escape(section.headline))
    yield ("> **{}**" if section.threads_differ else "{}").format(escape(section.thread_asymmetry))
    for table in section.tables:
        yield from _table(table)
    yield from key
    if section.caveats:
        yield "### Caveats"
    for kind, lines in section.caveats:
        yield from (f"**{kind}**", _list(lines))
    yield from ("### What ran", _list(section.facts))
    if section.commands:
        yield "\n".join(["```", *(f"$ {command}" for command in section.commands), "```"])


def render(records: Sequence[Record], gate: Gate | None, title: str | None) -> str:
    report = content(records, gate, title)
    blocks = [f"# {escape(report.title)}"] if report.title else []
    if report.gate:
        blocks += [f"## {report.gate.title}", escape(report.gate.headline)]
        blocks += (block for table in report.gate.tables for block in _table(table))
    key = ["### Key", "\n".join(f"- **{term}**: {meaning}" for term, meaning in report.key)]
    if overview := report.overview:
        blocks += [f"## {escape(overview.title)}", escape(overview.headline), *_table(overview.table), *key]
        key = []  # Only a report without an overview has the key in its section.
    blocks += (block for section in report.sections for block in _section(section, key))
    return seal.sealed("\n\n".join(blocks) + "\n\n")
