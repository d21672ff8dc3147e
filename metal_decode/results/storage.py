"""Saving records as JSON, and loading them with the llama-bench rows that join them."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from metal_decode.errors import InputError
from metal_decode.results import llama_bench_json, parsing
from metal_decode.results.assess import assess, reassess
from metal_decode.results.record import Host, Record
from metal_decode.utils import files
from metal_decode.utils.diagnostics import Notice

_FOLDERS = re.compile(r"(?<![\w./:~-])~?/(?:[^\s/]+/)+")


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
    if key == "command":  # Each word is a whole path or none, so its folders may hold spaces.
        return Path(value).name
    home = str(Path.home()).rstrip("/")
    return _FOLDERS.sub("", value.replace(f"{home}/", "~/") if home else value)


def _command_without_user(words: Sequence[str]) -> list[str]:
    """Two builds of a peer differ only in their folders, so keep those below the working or the home folder."""

    def relative(path: Path) -> str:
        home = files.expanded("~")
        for base, prefix in ((Path.cwd(), ""), (home, "~/")):
            if base.name and path.is_relative_to(base) and home.name not in path.relative_to(base).parts:
                return f"{prefix}{path.relative_to(base)}"
        return path.name

    return [relative(Path(os.path.normpath(word))) if word.startswith("/") else word for word in words]


def to_json(record: Record) -> str:
    """Indented, but with each step and each list of numbers on one line."""
    text = json.dumps(to_data(record), indent=1, allow_nan=False)
    leaves = re.compile(r"[\[{]\n(?: *(?:\"\w+\": )?(?:[-\d.e+]+|null),?\n)+ *[\]}]")
    return leaves.sub(lambda match: re.sub(r"\n *", "", match[0].replace(",\n", ", \n")), text) + "\n"


def list_to_json(records: Sequence[Record]) -> str:
    return "[\n" + ",\n".join(to_json(record).rstrip() for record in records) + "\n]\n"


def json_schema() -> dict[str, Any]:
    """What record.schema.json must hold."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Record)}


def load(paths: Sequence[Path]) -> list[Record]:
    """The files' records, with llama-bench's rows as further arms, and every figure derived afresh."""
    records: list[Record] = []
    rows: list[tuple[llama_bench_json.LlamaBenchRow, list[Notice]]] = []
    for path in paths:
        found = parsing.parse(files.read_text(path), str(path))
        records += [replace(record, warnings=record.warnings + found.notices) for record in found.records]
        rows += [(row, found.notices) for row in found.rows]
    given, rows, skipped = len(records), [each for each in rows if not each[0].is_mixed], _of_mixed_tests(rows)
    if not (records or rows):
        raise InputError("there is no prompt or generation test, only -pg tests, which mix them; run one with -p or -n")
    joining: dict[int, list[tuple[llama_bench_json.LlamaBenchRow, list[Notice]]]] = {}
    for row, notices in rows:
        if (index := _home_of(row, records, given)) is None:
            index, alone = len(records), assess(llama_bench_json.model_facts(row), Host(chip=row.chip), [])
            records.append(replace(alone, created=row.test_time))
        joining.setdefault(index, []).append((row, notices))
    return [_joined(record, joining.get(index, []), skipped) for index, record in enumerate(records)]


def _of_mixed_tests(rows: Sequence[tuple[llama_bench_json.LlamaBenchRow, list[Notice]]]) -> list[Notice]:
    if not (names := dict.fromkeys(row.file for row, _ in rows if row.is_mixed)):
        return []
    return [
        Notice("skipped", f"llama-bench's -pg tests of {', '.join(names)} mix prefill and decode, and are left out.")
    ]


def _home_of(row: llama_bench_json.LlamaBenchRow, records: Sequence[Record], given: int) -> int | None:
    """The record of the row's model whose work is nearest to its own, else the only record that was given."""

    def distance(index: int) -> tuple[bool, list[bool]]:
        gaps = [
            [
                (arm.device == "gpu") != row.on_gpu,
                arm.device == "cpu" and arm.threads != row.n_threads,
                arm.depth != row.n_depth,
                arm.n_gen != row.n_gen if row.n_gen else arm.n_prompt != row.n_prompt,
                arm.mode != "sync",
            ]
            for arm in records[index].arms
            if arm.is_ours
        ]
        return not row.ran_on(records[index].host.chip), min(gaps, default=[True] * 5)

    same = [
        i for i, record in enumerate(records) if row.ran(record.model) and (i < given or row.ran_on(record.host.chip))
    ]
    # A table does not name its file, so nothing says that it belongs with the record.
    return min(same, key=distance, default=0 if given == 1 and row.model_size else None)


def _joined(
    record: Record, rows: Sequence[tuple[llama_bench_json.LlamaBenchRow, list[Notice]]], skipped: list[Notice]
) -> Record:
    notices = [notice for _, of_its_file in rows for notice in of_its_file] + skipped
    arms = [*record.arms, *llama_bench_json.arms([row for row, _ in rows], record.model, record.host.chip)]
    if not arms:
        raise InputError(f"there is no prompt or generation test of {record.model.name}; run one with -p or -n")
    return reassess(record, arms, notices)
