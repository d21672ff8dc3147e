"""The values of -o. As in llama-bench, a format's name prints that format. Any other value is a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from metal_decode.cli.llama_flags import FlagError
from metal_decode.cli.output_file import OutputFile
from metal_decode.results import render
from metal_decode.results.record import Record
from metal_decode.results.render import seal
from metal_decode.utils import files

if TYPE_CHECKING:
    from metal_decode.results.regression import Gate

JSON_FORMATS = ("json", "jsonl")
PRINTABLE = (*JSON_FORMATS, *render.FORMATS, "svg")


@dataclass(frozen=True)
class Destination:
    format: str | None  # None if a file's suffix names no format.
    file: OutputFile | None  # None means stdout.


def destination(value: str, force: bool) -> Destination:
    if (name := value.lower()) in (*PRINTABLE, "markdown"):
        return Destination(render.format_for_suffix(name) or name, None)
    if name == "png":
        raise FlagError("a PNG cannot be printed; give -o a file's name, such as chart.png")
    if name == "sql" or name.endswith(".sql"):
        raise FlagError("there is no sql format; use -o csv, which sqlite3 can import")
    path = files.expand_user(value)
    suffix = path.suffix.lower().lstrip(".")
    format_name = suffix if suffix in JSON_FORMATS else render.format_for_suffix(suffix)
    return Destination(format_name, OutputFile(path, force, seal.is_sealed))


def rendered(
    records: Sequence[Record], format_name: str, gate: "Gate | None", title: str | None, chart: str | None = None
) -> str | bytes:
    """Return a report or a chart. Only a PNG is bytes."""
    if format_name not in render.CHART_FORMATS:
        return render.render(records, format_name, gate, title)
    from metal_decode.results.render import charts

    data = charts.alone(records, format_name, chart, title)
    return data if format_name == "png" else data.decode()
