"""llama-bench's Markdown table and its CSV, as the keys of its JSON. Neither has samples."""

import csv
import re
from collections.abc import Iterator

Fields = dict[str, object]

_COLUMNS = {
    **{"model": "model_filename", "backend": "backends", "threads": "n_threads", "ngl": "n_gpu_layers"},
    **{"fa": "flash_attn", "nkvo": "no_kv_offload", "mmap": "use_mmap", "sm": "split_mode", "mg": "main_gpu"},
    **{"ts": "tensor_split", "ot": "tensor_buft_overrides", "dev": "devices", "embd": "embeddings"},
}
_TEST = re.compile(r"(?:pp ?(\d{1,9}))?\+?(?:tg ?(\d{1,9}))?(?: @ d(\d{1,9}))?")
_SPEED = re.compile(r"(\d{1,12}(?:\.\d+)?) \S{1,3} (\d{1,12}(?:\.\d+)?)")  # Some consoles garble the ±.
_BUILD = re.compile(r"build: (\w+)")
_DELIMITER = re.compile(r"[,;\t]")


def rows(text: str) -> list[Fields]:
    lines = [line.strip(" \t>") for line in text.splitlines()]
    return [*_csv_rows(lines)] or [*_table_rows(lines)]


def _printed(fields: Fields, speed: str, deviation: str) -> Fields:
    tests = [f"{kind}{fields[key]}" for kind, key in (("pp", "n_prompt"), ("tg", "n_gen")) if fields[key] != "0"]
    printed = {"test": "+".join(tests), "tokens_per_s": speed, "deviation": deviation}
    return fields | {"samples_ns": [], "printed": printed}


def _csv_rows(lines: list[str]) -> Iterator[Fields]:
    header: list[str] = []
    delimiter = ","
    for line in lines:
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
            # A spreadsheet may have saved it again, with decimal commas.
            yield _printed({**fields}, *(fields[key].replace(",", ".") for key in ("avg_ts", "stddev_ts")))


def _table_rows(lines: list[str]) -> Iterator[Fields]:
    header: list[str] = []
    unsigned: list[Fields] = []  # The build is named after the table.
    for line in lines:
        cells = [" ".join(cell.split()) for cell in line.strip("|").split("|")]
        if build := _BUILD.match(line):
            yield from (fields | {"build_commit": build[1]} for fields in unsigned)
            unsigned = []
        elif {"model", "test", "t/s"} <= set(cells):
            header = cells
        elif header and len(cells) == len(header):
            unsigned += _table_row(dict(zip(header, cells, strict=True)))
    yield from unsigned


def _table_row(cells: dict[str, str]) -> Iterator[Fields]:
    test, speed = _TEST.fullmatch(cells.pop("test")), _SPEED.fullmatch(cells.pop("t/s"))
    if not (test and speed and (test[1] or test[2])):
        return
    # It prints sizes rounded, and leaves out most settings that are at their defaults.
    fields: Fields = {"build_commit": "", "model_size": 0, "model_n_params": 0, "n_threads": 0, "n_gpu_layers": 99}
    fields |= {_COLUMNS.get(name, name): cell for name, cell in cells.items() if name not in ("size", "params")}
    fields |= dict(zip(("n_prompt", "n_gen", "n_depth"), test.groups("0"), strict=True))
    yield _printed(fields, *speed.groups())
