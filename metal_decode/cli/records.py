"""Saves and shows the records of bench and compare, while they run and when they end."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from metal_decode.cli import console, report
from metal_decode.cli.output_file import OutputFile
from metal_decode.errors import InputError, SetupError
from metal_decode.results.record import Record
from metal_decode.utils.diagnostics import Notice


def _to_json(records: Sequence[Record], n_models: int) -> str:
    from metal_decode.results import storage

    if len(records) < n_models:
        missing = Notice("incomplete", f"Only {len(records)} of {n_models} models have a record.")
        records = [*records[:-1], replace(records[-1], warnings=[*records[-1].warnings, missing])]
    return storage.list_to_json(records) if n_models > 1 else storage.to_json(records[0])


def _show(records: Sequence[Record], n_models: int, as_json: bool) -> None:
    from metal_decode.results.regression import has_other_install, judge
    from metal_decode.results.render.content import content

    if as_json:
        console.stdout.write(_to_json(records, n_models))
    else:
        gate = judge(records, None, report.TOLERANCE, strict=False) if has_other_install(records) else None
        console.show_content(content(records, gate))
    for record in records:
        for warning in record.warnings:
            console.warn(f"{record.model.name}: {warning.message}" if n_models > 1 else warning.message)


def save_and_show(
    series: Sequence[Iterable[Record]], output: OutputFile | None, rounds: int | None, must_save: bool, as_json: bool
) -> None:
    """Run the models. Each yields records, of which the latest counts. Results are shown even if saving fails.

    `rounds` is 0 for a run without rounds, and None if their number is open.
    """
    records: list[Record] = []
    failure, finished, rounds_done = None, False, 0

    def save(file: OutputFile) -> SetupError | None:
        try:
            file.update(_to_json(records, len(series)))
        except SetupError as error:
            return error
        return None

    try:
        for index, model_records in enumerate(series):
            for rounds_done, record in enumerate(model_records, 1):  # noqa: B007 (used in the closing message)
                records[index:] = [record]
                if output and not output.is_stream:
                    failure = save(output)
        finished = True
    finally:
        if records and output and (output.is_stream or not finished):  # A pipe is written only once, at the end.
            failure = save(output)
        if records and (finished or failure or not output):
            _show(records, len(series), as_json)
        if records and output and not failure and (rounds != 0 or not finished):
            console.say(f"{_describe_saved(len(records), len(series), rounds_done, rounds)} in {output.path}")
    if failure and must_save:
        raise failure
    if failure:
        console.warn(f"The record was not saved: {failure}, with -o.")
    elif output:
        output.require_requested_name()


def _describe_saved(n_saved: int, n_models: int, rounds_done: int, rounds: int | None) -> str:
    if rounds == 0:
        return f"The records so far, of {n_saved} of {n_models} models, are" if n_models > 1 else "The record so far is"
    of_model = f" of model {n_saved} of {n_models}, and those before," if n_models > 1 else ""
    return f"The record of {rounds_done}{f' of {rounds}' if rounds else ''} rounds{of_model} is"


def default_output() -> OutputFile | None:
    """Return a new file in the cache folder. A comparison takes long, so its record is saved even without -o."""
    from metal_decode.hub import cache

    name = f"compare-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
    try:
        return OutputFile(cache.directory() / "records" / name, force=None)
    except (SetupError, InputError) as error:
        console.warn(f"The record will not be saved: {error}, with -o.")
        return None
