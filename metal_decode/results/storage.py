"""Saves records as JSON, and loads result files, attaching llama-bench's rows to the records that they match."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from metal_decode.errors import InputError
from metal_decode.results import llama_bench_json, parsing
from metal_decode.results.assess import assess
from metal_decode.results.llama_bench_json import LlamaBenchRow
from metal_decode.results.record import Arm, Host, Record
from metal_decode.utils import files
from metal_decode.utils.diagnostics import Notice

_FOLDERS = re.compile(r"(?<![\w./:~-])~?/(?:[^\s/]+/)+")
_RowWithNotices = tuple[LlamaBenchRow, list[Notice]]  # The notices are those of the row's file.


def to_data(record: Record) -> dict[str, Any]:
    """Return plain JSON values, without any folder that could name the user."""
    return _without_folders(msgspec.to_builtins(record)) | {"command": _command_without_user(record.command)}


def _without_folders(value: Any, key: str = "") -> Any:
    """Cut every path down to its last part. A category is the user's own text, and stays as it is."""
    if isinstance(value, dict):
        return {name: _without_folders(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(item, key) for item in value]
    if not isinstance(value, str) or key == "category":
        return value
    if key == "command":  # An argument is one whole path, so its folders may contain spaces.
        return Path(value).name
    home = str(Path.home()).rstrip("/")
    return _FOLDERS.sub("", value.replace(f"{home}/", "~/") if home else value)


def _command_without_user(argv: Sequence[str]) -> list[str]:
    """Make paths relative to the working or home folder. Names alone would not tell two builds of a peer apart."""

    def relative(path: Path) -> str:
        home = files.expand_user("~")
        for base, prefix in ((Path.cwd(), ""), (home, "~/")):
            if base.name and path.is_relative_to(base) and home.name not in path.relative_to(base).parts:
                return f"{prefix}{path.relative_to(base)}"
        return path.name

    def cleaned(option: str, word: str) -> str:
        if option in ("--peer-args", "--server"):  # The value is itself a command line.
            with suppress(ValueError):
                word = shlex.join(cleaned("", inner) for inner in shlex.split(word)) if " " in word else word
            return _without_folders(word)
        return relative(Path(os.path.normpath(word))) if word.startswith("/") else word

    return [cleaned(option, word) for option, word in pairwise(["", *argv])]


def to_json(record: Record) -> str:
    """Return indented JSON, but with each step and each list of numbers on one line."""
    text = json.dumps(to_data(record), indent=1, allow_nan=False)
    leaves = re.compile(r"[\[{]\n(?: *(?:\"\w+\": )?(?:[-\d.e+]+|null),?\n)+ *[\]}]")
    return leaves.sub(lambda match: re.sub(r"\n *", "", match[0].replace(",\n", ", \n")), text) + "\n"


def list_to_json(records: Sequence[Record]) -> str:
    return "[\n" + ",\n".join(to_json(record).rstrip() for record in records) + "\n]\n"


def to_json_lines(records: Sequence[Record]) -> str:
    return "".join(json.dumps(to_data(record), allow_nan=False) + "\n" for record in records)


def json_schema() -> dict[str, Any]:
    """Return the expected content of record.schema.json."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Record)}


def load(paths: Sequence[Path]) -> list[Record]:
    """Load the files' records, add llama-bench's rows to them as arms, and derive every figure again."""
    return from_texts((str(path), files.read_text(path)) for path in paths)


def from_texts(texts: Iterable[tuple[str, str]]) -> list[Record]:
    """Like `load`, for pairs of a source's name and its text."""
    records: list[Record] = []
    rows: list[_RowWithNotices] = []
    for source, text in texts:
        parsed = parsing.parse(text, source)
        records += [replace(record, warnings=record.warnings + parsed.notices) for record in parsed.records]
        rows += [(row, parsed.notices) for row in parsed.rows]
    skipped = []
    if mixed_files := dict.fromkeys(row.file for row, _ in rows if row.is_mixed):
        names = ", ".join(mixed_files)
        skipped = [Notice("skipped", f"llama-bench's -pg tests of {names} mix prefill and decode, and are left out.")]
    rows = [(row, notices) for row, notices in rows if not row.is_mixed]
    if not (records or rows):
        raise InputError("the files have only -pg tests, which mix prefill and decode; run llama-bench with -p or -n")
    n_saved = len(records)
    rows_by_record: dict[int, list[_RowWithNotices]] = {}
    for row, notices in rows:
        if (index := _matching_record(row, records, n_saved)) is None:
            index, empty = len(records), assess(llama_bench_json.model_facts(row), Host(chip=row.chip), [])
            records.append(replace(empty, created=row.test_time))
        rows_by_record.setdefault(index, []).append((row, notices))
    return [_with_rows(record, rows_by_record.get(index, []), skipped) for index, record in enumerate(records)]


def _matching_record(row: LlamaBenchRow, records: Sequence[Record], n_saved: int) -> int | None:
    """Return the index of the record with the row's model and the nearest work, else of the only saved record.

    The first `n_saved` records were loaded from files. The rest were made for earlier rows.
    """

    def differences(arm: Arm) -> list[bool]:
        return [
            (arm.device == "gpu") != row.on_gpu,
            arm.device == "cpu" and arm.threads != row.n_threads,
            arm.depth != row.n_depth,
            arm.n_gen != row.n_gen if row.n_gen else arm.n_prompt != row.n_prompt,
            arm.mode != "sync",
        ]

    def distance(index: int) -> tuple[bool, list[bool]]:
        nearest = min((differences(arm) for arm in records[index].arms if arm.is_ours), default=[True] * 5)
        return not row.ran_on(records[index].host.chip), nearest

    same_model = [i for i, r in enumerate(records) if row.ran(r.model) and (i < n_saved or row.ran_on(r.host.chip))]
    # A table's row has no model_size and does not name its file, so nothing ties it to the only saved record.
    return min(same_model, key=distance, default=0 if n_saved == 1 and row.model_size else None)


def _with_rows(record: Record, rows: Sequence[_RowWithNotices], skipped: list[Notice]) -> Record:
    notices = [notice for _, file_notices in rows for notice in file_notices] + skipped
    arms = [*record.arms, *llama_bench_json.arms([row for row, _ in rows], record.model, record.host.chip)]
    if not arms:
        raise InputError(f"there is no prompt or generation test of {record.model.name}; run one with -p or -n")
    assessed = assess(record.model, record.host, arms, record.warnings + notices)
    return replace(assessed, created=record.created, command=record.command, precision=record.precision)
