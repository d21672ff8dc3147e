"""Parses result files as people save them: our records and llama-bench's rows, mixed with log lines."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import Any, TypeVar, get_args

import msgspec

from metal_decode.errors import InputError
from metal_decode.results import llama_bench_json, llama_bench_tables, stats
from metal_decode.results.llama_bench_json import LlamaBenchRow
from metal_decode.results.record import Arm, Record, ServedMode
from metal_decode.utils.diagnostics import Notice

_Value = TypeVar("_Value")
# The quantifiers are possessive, so that a long run of blanks is scanned only once.
_NEXT_OBJECT = re.compile(r"[\s,\[\]]*+(?=\{\s*+(?:\"|\Z))")
_OBJECT_AT_LINE_START = re.compile(r"^[ \t,\[\]]*+(?=\{\s*+(?:\"|\Z))", re.MULTILINE)
_BRACKETS = re.compile(r"^[ \t]*+\]|\[[ \t]*+$", re.MULTILINE)
_MAX_FAULTS = 100
_MAX_NUMBER = 2**63
_ROW_KEYS = frozenset(field.name for field in fields(LlamaBenchRow)) - {"rest"}


@dataclass(frozen=True)
class ParsedResults:
    records: list[Record]
    rows: list[LlamaBenchRow]
    notices: list[Notice]


def parse(text: str, source: str) -> ParsedResults:
    text = text.replace("\ufeff", "")  # Concatenated files have byte order marks in the middle.
    values, damage = _objects(text)
    # The output of `report --json` has its records in a list, beside the gate.
    lists = (
        value["records"] if "gate" in value and type(value.get("records")) is list else [value] for value in values
    )
    values = [value for each in lists for value in each if isinstance(value, dict)]
    records = [_record(value, source) for value in values if "schema" in value]
    json_rows = [value for value in values if "schema" not in value and "build_commit" in value]
    rows = [_row(value | {"printed": None}, source) for value in json_rows]
    notices, name = [], PurePath(source).name  # A report shows the notices, and must not name the user's folders.
    if unnamed := sum("samples_ns" in value and not value.keys() & {"schema", "build_commit"} for value in values):
        notices.append(Notice("skipped", f"{name} has {unnamed} rows with no build_commit, which are left out."))
    for printed_rows, lines in llama_bench_tables.read(text):
        # With `-o json -oe md`, llama-bench prints each test twice and the outputs garble each other: do not warn then.
        if lines and not rows:
            cause = f"{name} has {len(lines)} lines that could not be read as llama-bench's rows and are left out"
            notices.append(Notice("skipped", f"{cause}, the first being line {lines[0]}."))
        known = {_test_key(row) for row in rows}
        rows += [row for value in printed_rows if _test_key(row := _row(value, source)) not in known]
    if not records and not rows:
        raise InputError(f"{source} {f'is {damage}; run the benchmark again' if damage else _why_no_results(text)}")
    if damage:
        notices.append(Notice("incomplete", f"{name} is {damage}, so only its complete results are shown."))
    is_debug = llama_bench_json.warns_of_debug_build(text)
    return ParsedResults(records, [replace(row, debug_build=is_debug) for row in rows], notices)


def _test_key(row: LlamaBenchRow) -> tuple[object, ...]:
    """Return a key that is equal for the same test in any of llama-bench's output formats."""
    speed = row.printed.tokens_per_s if row.printed else row.rest.get("avg_ts")
    return row.n_prompt, row.n_gen, row.n_depth, f"{speed:.2f}" if isinstance(speed, float) else None


def _objects(text: str) -> tuple[list[dict[str, Any]], str | None]:
    """Return each complete JSON object that starts a line or follows another, and a description of any damage."""
    faults: list[str] = []
    values, outline = [], ""  # The outline has the brackets outside the objects, and a dot for each object.
    offset, decoder = 0, json.JSONDecoder()
    while len(faults) < _MAX_FAULTS:
        if not (match := _NEXT_OBJECT.match(text, offset) or _OBJECT_AT_LINE_START.search(text, offset)):
            break
        outline += "".join(_BRACKETS.findall(text[offset : match.end()])) + "."
        try:
            value, offset = decoder.raw_decode(text, match.end())
            values.append(value)
        except (ValueError, RecursionError) as error:
            offset = max(getattr(error, "pos", len(text)), match.end() + 1)
            line = text.count("\n", 0, getattr(error, "pos", match.end())) + 1
            faults.append(f"cut off or damaged at line {line}")
    outline += "".join(_BRACKETS.findall(text[offset:]))
    if values and re.search(r"\[\.++(?!\])", "".join(outline.split())):
        faults.append("cut off, as when llama-bench fails in the middle of a sweep")
    return values, faults[0] if faults else None


def _damaged(source: str, cause: object) -> InputError:
    return InputError(f"{source} is damaged: {cause}; run the benchmark again")


def _convert(value: object, kind: type[_Value], source: str, strict: bool = True) -> _Value:
    try:
        converted = msgspec.convert(value, kind, strict=strict)
        _require_sane(msgspec.to_builtins(converted), "", source)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _damaged(source, error) from None
    return converted


def _require_sane(value: object, key: str, source: str) -> None:
    """Reject negative numbers, and numbers so large or so small that a derived figure would overflow."""
    if isinstance(value, dict):
        for name, item in value.items():
            _require_sane(item, name, source)
    elif isinstance(value, list | tuple):
        for item in value:
            _require_sane(item, key, source)
    elif isinstance(value, int | float) and value:
        signed = key.startswith(("orchestration_", "device_")) or key.endswith(("flash_attn", "n_gpu_layers"))
        if not 1e-100 < (abs(value) if signed else value) < _MAX_NUMBER:
            raise _damaged(source, f"{key} is {str(value)[:24]}, which is out of range")


def _require_samples(arms: Sequence[Arm], source: str) -> None:
    for arm in arms:
        if arm.requests or arm.mode in get_args(ServedMode):
            if not (len(arm.requests) == len(arm.samples_ns) == len(arm.rounds) and stats.has_request_times(arm)):
                raise _damaged(source, f"{arm.title} does not give one request for each time")
            continue
        phases = ((arm.n_gen, arm.samples_ns), (arm.n_prompt, arm.prefill_samples_ns))
        timed = [(tokens, samples) for tokens, samples in phases if tokens or samples]
        all_positive = all(tokens and samples and min(samples) for tokens, samples in timed)
        if not ((timed or arm.printed) and arm.width and all_positive):
            raise _damaged(source, f"{arm.title} lacks positive times")
        counts = [count for a in arm.answers for count in (a.tokens, a.passes, a.plain_tokens, a.plain_ns)]
        if len(arm.answers) != (len(arm.samples_ns) if arm.mode == "speculative" else 0) or not all(counts):
            raise _damaged(source, f"{arm.title} does not give one answer for each time")
        if arm.answers and arm.prefill_samples_ns:
            raise _damaged(source, f"{arm.title} has both answers and a prefill")
        if arm.rounds and any(len(samples) != len(arm.rounds) for _, samples in timed):
            raise _damaged(source, f"{arm.title} does not give one round for each time")


def _record(value: dict[str, Any], source: str) -> Record:
    if value["schema"] != 1:
        raise InputError(f"{source} has schema {str(value['schema'])[:24]}, not 1; upgrade metal-decode")
    record = _convert(value, Record, source)
    _require_samples(record.arms, source)
    if not all(index < len(record.arms) for pair in record.comparisons for index in (pair.arm, pair.peer)):
        raise _damaged(source, "a comparison names a missing arm")
    return record


def _row(value: dict[str, Any], source: str) -> LlamaBenchRow:
    known = {key: item for key, item in value.items() if key in _ROW_KEYS}
    row = _convert(known, LlamaBenchRow, source, strict=value["printed"] is None)
    row = replace(row, rest={key: item for key, item in value.items() if key not in known})
    _require_samples(llama_bench_json.arms([row], llama_bench_json.model_facts(row), None), source)
    return row


def _why_no_results(text: str) -> str:
    if not text.strip():
        return "is empty; run the benchmark again"
    if "[" in map(str.strip, text.splitlines()) and "{" not in text:
        return "holds a lone [, which llama-bench leaves when it cannot load the model; run it with -v to see why"
    return "holds neither a metal-decode record nor a test of llama-bench; give a record, or llama-bench's -o json"
