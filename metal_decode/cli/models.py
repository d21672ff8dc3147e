"""The models list, models pull and models rm commands."""

import click

from metal_decode.cli import console, options
from metal_decode.errors import UnsupportedError


@click.group()
def models() -> None:
    """Show and manage the models on this machine."""


@models.command("list", cls=options.Command)
@options.as_json
def list_(as_json: bool) -> None:
    """List the models on disk. This covers the stores of metal-decode, Hugging Face, LM Studio and Ollama."""
    from metal_decode.hub import inventory

    entries = list(inventory.entries())
    if as_json:
        keys = "name", "bytes", "kept_by", "removable", "path"
        values = ((e.name, e.bytes, e.kept_by, bool(e.ours), str(e.files[0])) for e in entries)
        console.show_json([dict(zip(keys, row, strict=True)) for row in values])
    elif entries:
        rows = [("MODEL", "GB", "KEPT BY", "")]
        rows += [(e.name, f"{e.bytes / 1e9:.2f}", e.kept_by, "removable" if e.ours else "") for e in entries]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        console.show_lines([f"{a:{widths[0]}}  {b:>{widths[1]}}  {c:{widths[2]}}  {d}".rstrip() for a, b, c, d in rows])
    else:
        console.say("There are no models on disk. Try `metal-decode models pull smollm2`.")


@models.command(cls=options.Command)
@options.model
def pull(model: str) -> None:
    """Download or build a model, and print its path."""
    from metal_decode import formats, hub

    path = hub.resolve(model)
    try:
        formats.read_checkpoint(path)
    except UnsupportedError as error:
        console.warn(f"this model cannot run: {error}")
    console.show_lines([str(path)])


@models.command(cls=options.Command)
@options.model
def rm(model: str) -> None:
    """Delete a model that metal-decode built or downloaded. Other programs' files are never deleted."""
    from metal_decode.hub import inventory

    console.show_lines([f"Removed {path}" for path in inventory.remove(model)])
