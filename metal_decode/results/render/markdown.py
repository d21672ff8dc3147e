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


def _escape(text: str) -> str:
    return _MARKUP.sub(lambda match: {"<": "&lt;", ">": "&gt;"}.get(match[0], "\\" + match[0]), text)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_escape, cells)) + " |"


def _table(table: Table) -> Iterator[str]:
    rule = "| --- |" + " ---: |" * (len(table.headers) - 1)
    yield f"### {_escape(table.title)}"
    yield "\n".join([_row(table.headers), rule, *map(_row, table.rows)])
    yield from map(_escape, table.notes)


def _list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(line)}" for line in lines)


def _section(section: Section, gate: Sequence[str], key: Sequence[str]) -> Iterator[str]:
    yield from (f"## {_escape(section.title)}", _escape(section.headline))
    yield ("> **{}**" if section.threads_differ else "{}").format(_escape(section.thread_asymmetry))
    yield from gate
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


def render(records: Sequence[Record], gate: Gate | None) -> str:
    report, blocks = content(records, gate), []
    gate_table = list(_table(report.gate)) if report.gate else []
    key = ["### Key", "\n".join(f"- **{term}**: {meaning}" for term, meaning in report.key)]
    if overview := report.overview:
        blocks += [f"## {_escape(overview.title)}", _escape(overview.headline), *_table(overview.table)]
        blocks += gate_table + key
        gate_table, key = [], []  # Only a report without an overview has these in its section.
    blocks += (block for section in report.sections for block in _section(section, gate_table, key))
    return seal.sealed("\n\n".join(blocks) + "\n\n")
