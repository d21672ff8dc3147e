"""Records as JSON, and result files as people save them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from metal_decode import files
from metal_decode.errors import InputError
from metal_decode.results import llama_bench
from metal_decode.results.assess import assess, reassess
from metal_decode.results.record import Arm, Host, Notice, Record

_FOLDERS = re.compile(r"(?<![\w./:~-])~?/(?:[^\s/]+/)+")
_NEXT_IN_ARRAY = re.compile(r"\s*,\s*(?=\{)")
_OPENING = re.compile(r"^[ \t]*[\[,]?[ \t]*(?=\{\s*(?:\"|\Z))", re.MULTILINE)


def to_data(record: Record) -> dict[str, Any]:
    """Plain JSON values. Paths keep only their last part, so no user name or home folder is saved."""
    return _without_folders(msgspec.to_builtins(record))


def _without_folders(value: Any) -> Any:
    if isinstance(value, str):
        home = str(Path.home()).rstrip("/")
        return _FOLDERS.sub("", value.replace(f"{home}/", "~/") if home else value)
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    return [_without_folders(item) for item in value] if isinstance(value, list | tuple) else value


def to_json(record: Record) -> str:
    """Indented, but with each step and each list of numbers on one line."""
    text = json.dumps(to_data(record), indent=1, allow_nan=False)
    leaves = re.compile(r"[\[{]\n(?: *(?:\"\w+\": )?(?:[-\d.e+]+|null),?\n)+ *[\]}]")
    return leaves.sub(lambda match: re.sub(r"\n *", "", match[0].replace(",\n", ", \n")), text) + "\n"


def save(record: Record, path: Path) -> None:
    files.write_text(path, to_json(record))


def json_schema() -> dict[str, Any]:
    """What record.schema.json must hold."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Record)}


def _objects(text: str, source: str) -> Iterator[dict[str, Any]]:
    """Each object that starts a line or follows another: a document, an array or JSON Lines, among any log lines."""
    at, decoder = 0, json.JSONDecoder()
    while match := _NEXT_IN_ARRAY.match(text, at) or _OPENING.search(text, at):
        try:
            value, at = decoder.raw_decode(text, match.end())
        except (ValueError, RecursionError) as error:
            where = f"at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "in its nesting"
            raise InputError(f"{source} is cut off or damaged {where}; run the benchmark again") from None
        yield value
    if at and re.search(r"^\[\s*\{", text, re.MULTILINE) and "]" not in text[at:]:
        raise InputError(f"{source} is cut off after a whole row; run the benchmark again")


def _convert(value: Any, kind: Any, source: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{source} is damaged: {error}; run the benchmark again") from None


def _require_samples(arms: Sequence[Arm], source: str) -> None:
    for arm in arms:
        phases = ((arm.n_gen, arm.samples_ns), (arm.n_prompt, arm.prefill_samples_ns))
        timed = [(tokens, samples) for tokens, samples in phases if tokens or samples]
        if not timed or not all(t > 0 and s and 0 < min(s) <= max(s) < 2**63 for t, s in timed):
            raise InputError(f"{source} is damaged: {arm.title} lacks positive times; run the benchmark again")


def parse(text: str, source: str) -> tuple[list[Record], list[llama_bench.Row]]:
    records, rows = [], []
    for value in _objects(text, source):
        if "schema" in value:
            if value["schema"] != 1:
                raise InputError(f"{source} has schema {value['schema']!r}, and this release reads 1; upgrade it")
            record: Record = _convert(value, Record, source)
            _require_samples(record.arms, source)
            if not all(0 <= index < len(record.arms) for c in record.comparisons for index in (c.arm, c.peer)):
                raise InputError(f"{source} is damaged: a comparison names a missing arm; run the benchmark again")
            records.append(record)
        elif "build_commit" in value:
            rows.append(row := _convert(value, llama_bench.Row, source))
            _require_samples(llama_bench.arms([row], llama_bench.model_facts(row)), source)
    if not records and not rows:
        raise InputError(f"{source} {_instead(text)}")
    return records, rows


def _instead(text: str) -> str:
    if not text.strip():
        return "is empty; run the benchmark again"
    if re.search(r"^\[\s*$", text, re.MULTILINE) and "{" not in text:
        return "holds a lone [, which llama-bench leaves when it cannot load the model; run it with -v to see why"
    if re.search(r"^\| *model|^build_commit,", text, re.MULTILINE):
        return "is llama-bench's table or CSV, which has no raw samples; run it with -o json"
    return "holds neither a metal-decode record nor llama-bench's JSON; give one of those"


def load(paths: Sequence[Path]) -> list[Record]:
    """The files' records. llama-bench's rows join the record of the same model, or else the only record."""
    records: list[Record] = []
    rows: list[llama_bench.Row] = []
    for path in paths:
        its_records, its_rows = parse(files.read_text(path), str(path))
        records += its_records
        rows += its_rows
    given = len(records)
    joining: dict[int, list[llama_bench.Row]] = {}
    for row in rows:
        same = (index for index, record in enumerate(records) if llama_bench.ran(row, record.model))
        index = next(same, 0 if given == 1 else len(records))
        if index == len(records):
            alone = assess(llama_bench.model_facts(row), Host(chip=row.gpu_info or row.cpu_info), [])
            records.append(replace(alone, created=row.test_time))
        joining.setdefault(index, []).append(row)
    return [_joined(record, joining.get(index, [])) for index, record in enumerate(records)]


def _joined(record: Record, rows: Sequence[llama_bench.Row]) -> Record:
    """With the rows as further arms, and every figure derived afresh from the raw samples."""
    notices, chip = [], record.host.chip
    for row in rows:
        if row.n_prompt and row.n_gen:
            notices.append(Notice("skipped", "llama-bench's -pg tests mix prefill and decode, and are left out."))
        if chip not in f"{row.cpu_info} {row.gpu_info}":
            where = row.gpu_info or row.cpu_info
            notices.append(Notice("other_host", f"llama-bench ran on {where}, not {chip}. Run both on one machine."))
    arms = [*record.arms, *llama_bench.arms(rows, record.model)]
    if not arms:
        raise InputError(f"there is no prompt or generation test of {record.model.name}; run one with -p or -n")
    return reassess(record, arms, notices)
