"""serve."""

from typing import Any

import click

from metal_decode.cli import options


@click.command(cls=options.Command)
@options.model
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 takes any free one.")
@click.option("--api-key", envvar="METAL_DECODE_API_KEY", show_envvar=True, help="Answer only requests that have it.")
@click.option("--parallel", type=click.IntRange(1, 64), default=4, help="Requests that decode in the same pass.")
@click.option(
    "--cache-ram",
    type=click.IntRange(min=0),
    metavar="MIB",
    help="Memory for prefixes between requests (default: half of what there is for caches, up to 8192).",
)
@options.template
@options.sampling
@options.draft
@options.tokenizer
@options.engine
@options.distributed
def serve(model: str, host: str, port: int, api_key: str | None, cache_ram: int | None, **given: Any) -> None:
    """Answer OpenAI's API over HTTP. The sampling options are for what a request leaves out."""
    from metal_decode import server
    from metal_decode.cli import console
    from metal_decode.runtime.sampling import warn_of_idle_filters
    from metal_decode.server.openai.requests import Defaults

    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise click.UsageError("--api-key is empty, or has space around it")
    defaults = Defaults(options.sampling_of(given), dict(given["template_var"]), given["parse_special"])
    warn_of_idle_filters(defaults.sampling)
    settings = server.ServerSettings(given["parallel"], cache_ram and cache_ram << 20, api_key, defaults)
    with server.listen(host, port) as listener:
        running = server.Server(options.session_of(model, given), listener, settings)
        with running.stopped_by_signals():
            running.run()
    console.say("Stopped.")
