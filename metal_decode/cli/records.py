"""Saves and shows the records of bench and compare, while they run and when they end."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from metal_decode.cli import console, formats, options, streams
from metal_decode.cli.formats import JSON_FORMATS
from metal_decode.cli.llama_flags import FlagError
from metal_decode.cli.output_file import OutputFile
from metal_decode.errors import InputError, SetupError
from metal_decode.results.record import Record
from metal_decode.utils.diagnostics import Notice


class RecordOutputs:
    """The places that -o, -oe and --json name. The constructor checks them, so create it before any timing."""

    def __init__(self, params: dict[str, Any]) -> None:
        destinations = [formats.destination(value, params["force"]) for value in dict.fromkeys(params["output"])]
        printed = {each.format for each in destinations if not each.file} | ({"json"} if params["as_json"] else set())
        if len(printed) > 1:
            raise FlagError(
                "-o and --json name two formats for stdout; keep one, and send the other to a file or to -oe"
            )
        self._stdout_format, self._title = next(iter(printed), None), params["title"]
        self._stderr_format = None if params["output_err"] == "none" else params["output_err"]
        self._files = {each.file: each.format or "json" for each in destinations if each.file}
        for unnamed in (each.file.path for each in destinations if each.file and not each.format):
            if unnamed.suffix:
                console.warn(f"{unnamed.suffix} is not a format's suffix, so {unnamed.name} gets the JSON record.")
        self._cached: OutputFile | None = None
        if self._stdout_format in JSON_FORMATS and {*self._files.values(), self._stderr_format} <= {
            *JSON_FORMATS,
            None,
        }:
            options.warn_if_given(["title"], "on a JSON record")

    def keep_a_record(self) -> None:
        """Save the record in the cache folder, unless -o names a file for it. A comparison takes long to repeat."""
        from metal_decode.hub import cache

        if set(self._files.values()).isdisjoint(JSON_FORMATS):
            name = f"compare-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
            try:
                self._cached = OutputFile(cache.directory() / "records" / name, force=None)
                self._files[self._cached] = "json"
            except (SetupError, InputError) as error:
                console.warn(f"The record will not be saved: {error}, with -o.")

    def run(self, series: Sequence[Iterable[Record]], rounds: int | None) -> None:
        """Run the models. Each yields records, of which the latest counts. Results are shown even if saving fails.

        `rounds` is 0 for a run without rounds, and None if their number is open.
        """
        records: list[Record] = []
        finished, rounds_done, n_models = False, 0, len(series)
        # A pipe can be written only once, and drawing a report would disturb the timings.
        growing = [file for file, name in self._files.items() if name in JSON_FORMATS and not file.is_stream]
        try:
            for index, model_records in enumerate(series):
                for rounds_done, record in enumerate(model_records, 1):  # noqa: B007 (used in the closing message)
                    records[index:] = [record]
                    self._save(growing, records, n_models)
            finished = True
        finally:
            failures = self._save(self._files, records, n_models) if records else {}
            if records and (finished or failures or not self._files):
                self._show(records, n_models)
            for file in self._files if records and (rounds != 0 or not finished) else ():
                if file not in failures:
                    is_record = self._files[file] in JSON_FORMATS
                    saved = (
                        _describe_saved(len(records), n_models, rounds_done, rounds) if is_record else "The report is"
                    )
                    console.say(f"{saved} in {file.path}")
        for file in self._files:
            if file is self._cached and file in failures:
                console.warn(f"The record was not saved: {failures[file]}, with -o.")
            elif file in failures:
                raise failures[file]
            file.require_requested_name()

    def _save(
        self, files: Iterable[OutputFile], records: Sequence[Record], n_models: int
    ) -> dict[OutputFile, SetupError]:
        failures = {}
        for file in files:
            try:
                file.update(self._content(records, n_models, self._files[file]))
            except SetupError as error:
                failures[file] = error
        return failures

    def _content(self, records: Sequence[Record], n_models: int, format_name: str) -> str | bytes:
        from metal_decode.results import storage
        from metal_decode.results.regression import gate_of

        if len(records) < n_models:
            missing = Notice("incomplete", f"Only {len(records)} of {n_models} models have a record.")
            records = [*records[:-1], replace(records[-1], warnings=[*records[-1].warnings, missing])]
        if format_name == "json":
            return storage.list_to_json(records) if n_models > 1 else storage.to_json(records[0])
        if format_name == "jsonl":
            return storage.to_json_lines(records)
        return formats.rendered(records, format_name, gate_of(records), self._title)

    def _show(self, records: Sequence[Record], n_models: int) -> None:
        from metal_decode.results.regression import gate_of
        from metal_decode.results.render.content import content

        if self._stdout_format:
            console.stdout.write(str(self._content(records, n_models, self._stdout_format)))
        else:
            console.show_content(content(records, gate_of(records), self._title))
        if self._stderr_format:
            streams.write_error(str(self._content(records, n_models, self._stderr_format)))
        for record in records:
            for warning in record.warnings:
                console.warn(f"{record.model.name}: {warning.message}" if n_models > 1 else warning.message)


def _describe_saved(n_saved: int, n_models: int, rounds_done: int, rounds: int | None) -> str:
    if rounds == 0:
        return f"The records so far, of {n_saved} of {n_models} models, are" if n_models > 1 else "The record so far is"
    of_model = f" of model {n_saved} of {n_models}, and those before," if n_models > 1 else ""
    return f"The record of {rounds_done}{f' of {rounds}' if rounds else ''} rounds{of_model} is"
