"""models list, pull and rm."""

import click

from metal_decode.cli import options


@click.group()
def models() -> None:
    """Show and manage the models on this machine."""


@models.command("list", cls=options.Command)
@options.as_json
def list_(as_json: bool) -> None:
    """Show the models that are on disk: ours, the Hugging Face cache's, LM Studio's and Ollama's."""
    from metal_decode.cli import console
    from metal_decode.hub import inventory

    found = list(inventory.entries())
    if as_json:
        keys = "name", "bytes", "kept_by", "removable", "path"
        values = ((e.name, e.bytes, e.kept_by, bool(e.ours), str(e.files[0])) for e in found)
        console.show_json([dict(zip(keys, each, strict=True)) for each in values])
    elif found:
        rows = [("MODEL", "GB", "KEPT BY", "")]
        rows += [(e.name, f"{e.bytes / 1e9:.2f}", e.kept_by, "removable" * bool(e.ours)) for e in found]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        console.show_lines([f"{a:{widths[0]}}  {b:>{widths[1]}}  {c:{widths[2]}}  {d}".rstrip() for a, b, c, d in rows])
    else:
        console.say("There are no models on disk. Try `metal-decode models pull smollm2`.")


@models.command(cls=options.Command)
@options.model
def pull(model: str) -> None:
    """Download or make a model without running it, and print its path."""
    from metal_decode import formats, hub
    from metal_decode.cli import console
    from metal_decode.errors import UnsupportedError

    path = hub.resolve(model)
    try:
        formats.read_checkpoint(path)
    except UnsupportedError as error:
        console.warn(f"this model cannot run: {error}")
    console.show_lines([str(path)])


@models.command(cls=options.Command)
@options.model
def rm(model: str) -> None:
    """Delete a model that metal-decode made or downloaded. It touches nothing else."""
    from metal_decode.cli import console
    from metal_decode.hub import inventory

    console.show_lines([f"Removed {path}" for path in inventory.remove(model)])
