"""Parses llama-bench's Markdown tables and CSV into rows with its JSON keys. Neither format has samples."""

import csv
import re
from collections import defaultdict
from collections.abc import Sequence

Fields = dict[str, object]
Printout = tuple[list[Fields], list[int]]  # The rows, and the numbers of lines that look like rows but do not parse.

_COLUMNS = {
    **{"model": "model_filename", "backend": "backends", "threads": "n_threads", "ngl": "n_gpu_layers"},
    **{"fa": "flash_attn", "nkvo": "no_kv_offload", "mmap": "use_mmap", "sm": "split_mode", "mg": "main_gpu"},
    **{"ts": "tensor_split", "ot": "tensor_buft_overrides", "dev": "devices", "embd": "embeddings"},
    **{"lm": "load_mode", "nopo": "no_op_offload", "noh": "no_host", "rpk": "repack"},
}
_TEST = re.compile(r"(?:pp ?(\d{1,9}))?\+?(?:tg ?(\d{1,9}))?(?: ?@ ?(?:d|pp)(\d{1,9}))?")  # ik_llama.cpp writes @pp.
_SPEED = re.compile(r"(\d{1,12}(?:\.\d+)?) \S{1,3} (\d{1,12}(?:\.\d+)?)")  # Some consoles garble the ±.
_ROW_END = re.compile(r"\d ± +[\d.]+[*\s]*\||\b(?:pp|tg) ?\d.* ± ")
_BUILD = re.compile(r"build: (\w+)(?: \((\d{1,9})\))?")
_DELIMITER = re.compile(r"[,;\t]")
_WITH_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
# A table leaves out a setting that is at its default. In these builds, flash attention is known to default to off.
_FLASH_OFF_BUILDS = range(2, 9223)  # A shallow clone reports build 1.


def read(text: str) -> tuple[Printout, Printout]:
    """Return the CSV rows and the Markdown table rows that the text holds."""
    lines = [line.strip(" \t>") for line in text.split("\n")]
    return _read_csv(lines), _read_tables(lines)


def _printed(fields: Fields, speed: str, deviation: str) -> Fields:
    tests = [f"{kind}{fields[key]}" for kind, key in (("pp", "n_prompt"), ("tg", "n_gen")) if fields[key] != "0"]
    printed = {"test": "+".join(tests), "tokens_per_s": speed, "deviation": deviation}
    return fields | {"samples_ns": [], "printed": printed}


def _with_decimal_points(numbers: Sequence[str], delimiter: str) -> list[str]:
    """Undo a spreadsheet's formatting: it may have saved decimal commas, or commas between thousands."""
    has_decimal_comma = any("," in number and not _WITH_THOUSANDS.fullmatch(number) for number in numbers)
    if has_decimal_comma or (delimiter != "," and not any("." in number for number in numbers)):
        return [number.replace(".", "").replace(",", ".") if "," in number else number for number in numbers]
    return [number.replace(",", "") for number in numbers]


def _read_csv(lines: list[str]) -> Printout:
    rows, unread_lines, header, delimiter = [], [], list[str](), ","
    for number, line in enumerate(lines, 1):
        if match := "build_commit" in line and _DELIMITER.search(line):
            delimiter = match[0]
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error:
            continue  # A log line.
        if match and {"n_prompt", "n_gen", "avg_ts", "stddev_ts"} <= set(cells):
            header = cells
        elif header and len(cells) == len(header) and any(cells):
            fields = dict(zip(header, cells, strict=True))
            speeds = _with_decimal_points([fields["avg_ts"], fields["stddev_ts"]], delimiter)
            rows.append(_printed({**fields}, *speeds))
        elif header and any(cells) and (line.startswith('"') or 2 * len(cells) > len(header)):
            unread_lines.append(number)
    return rows, unread_lines


def _read_tables(lines: list[str]) -> Printout:
    unread_lines, header = [], list[str]()
    runs: list[list[Fields]] = [[]]  # The rows, split at each `build:` line.
    builds: list[re.Match[str]] = []
    for number, line in enumerate(lines, 1):
        cells = [" ".join(cell.split()).strip("*`_") for cell in line.strip("|").split("|")]
        if build := _BUILD.match(cells[0]):
            builds.append(build)
            runs.append([])
        elif {"model", "test", "t/s"} <= set(cells):
            header = cells
        elif len(cells) == len(header) and (row := _table_row(dict(zip(header, cells, strict=True)))):
            runs[-1].append(row)
        elif (header and line.startswith("|") and re.search(r"\d", line)) or _ROW_END.search(line[-200:]):
            unread_lines.append(number)
    # llama-bench prints its build below the table, but someone may have moved each such line above its table.
    for rows, build in zip(runs[1:] if runs[-1] and not runs[0] else runs, builds, strict=False):
        for row in rows:
            row["build_commit"] = build[1]
            if row["flash_attn"] is None and int(build[2] or 0) in _FLASH_OFF_BUILDS:
                row["flash_attn"] = False
    return _named_by_size([row for run in runs for row in run]), unread_lines


def _named_by_size(rows: list[Fields]) -> list[Fields]:
    """A table names a model's type, not its file. Append the size where two files have the same type."""
    sizes = defaultdict(set)
    for row in rows:
        sizes[row["model_filename"]].add(row.get("size"))
    for row in rows:
        if (size := row.pop("size", None)) and len(sizes[row["model_filename"]]) > 1:
            row["model_filename"] = f"{row['model_filename']} ({size})"
    return rows


def _table_row(cells: dict[str, str]) -> Fields | None:
    """Require a back end: other tools, such as llama-benchy, print the same headings without one."""
    test, speed = _TEST.fullmatch(cells.pop("test")), _SPEED.fullmatch(cells.pop("t/s").replace("*", ""))
    if not (test and speed and (test[1] or test[2]) and cells.get("backend")):
        return None
    fields: Fields = {"build_commit": "", "model_size": 0, "model_n_params": 0, "n_threads": 0}
    fields |= {"n_gpu_layers": None, "flash_attn": None}
    fields |= {_COLUMNS.get(name, name): cell for name, cell in cells.items() if name != "params"}
    fields |= dict(zip(("n_prompt", "n_gen", "n_depth"), test.groups("0"), strict=True))
    return _printed(fields, *speed.groups())
