import re
from collections.abc import Iterator, Sequence

from metal_decode.results.record import Record
from metal_decode.results.render.content import content

# An underscore inside a word, as in Q4_K_S, is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def _escape(text: str) -> str:
    return _MARKUP.sub(lambda match: {"<": "&lt;", ">": "&gt;"}.get(match[0], "\\" + match[0]), text)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_escape, cells)) + " |"


def _blocks(record: Record) -> Iterator[str]:
    report = content(record)
    yield f"## {_escape(report.title)}"
    yield f"> **{_escape(report.thread_asymmetry)}**"
    for table in report.tables:
        rule = "| --- |" + " ---: |" * (len(table.headers) - 1)
        yield f"### {table.title}"
        yield "\n".join([_row(table.headers), rule, *map(_row, table.rows)])
        yield from map(_escape, table.notes)
    for heading, lines in (("Warnings", report.warnings), ("What ran", report.facts)):
        if lines:
            yield f"### {heading}"
            yield "\n".join(f"- {_escape(line)}" for line in lines)
    if report.commands:
        yield "\n".join(["```", *(f"$ {command}" for command in report.commands), "```"])


def render(records: Sequence[Record]) -> str:
    return "\n\n".join(block for record in records for block in _blocks(record)) + "\n"


# Each kind of line in a report of this release or an earlier one.
_LINE = re.compile(
    r"|## .*|> \*\*Thread-count asymmetry: .*|\|.*\||- .*|```|\$ .*|Device time: .*|The gains add up to the gap .*"
    r"|### (Decode|Passes|Prefill|As llama-bench printed it|metal-decode against each peer|Each step|Warnings|What ran)"
    r"|### Speculation( by category)?"
)


def is_report(text: str) -> bool:
    sections = [section.splitlines() for section in re.split(r"^(?=## )", text, flags=re.MULTILINE)]
    return not sections[0] and all(
        any(line.startswith("> ") for line in lines[2:3])
        and "### What ran" in lines
        and all(map(_LINE.fullmatch, lines))
        for lines in sections[1:]
    )
