"""The serve command."""

import re
from typing import Any

import click

from metal_decode.cli import console, options


def _origin(text: str) -> str:
    """Return the origin as a browser sends it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.strip().rstrip("/").lower())
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise click.UsageError(f"--allow-origin {text[:100]} is no origin; give one like http://localhost:3000, or *")
    return origin


@click.command(cls=options.Command)
@options.model
@click.option("--host", default="127.0.0.1", help="Listen on this address.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="Listen on this port (0: any).")
@click.option("--api-key", envvar="METAL_DECODE_API_KEY", show_envvar=True, help="Require this key in requests.")
@options.repeatable("--allow-origin", metavar="ORIGIN", help="Let web pages of this origin use the server (*: all).")
@click.option("--parallel", type=click.IntRange(1, 64), default=4, help="Batch up to this many requests at once.")
@click.option(
    "--cache-ram",
    type=click.IntRange(min=0),
    metavar="MIB",
    help="Limit the prefix cache to this many MiB (default: half of the memory for KV caches, up to 8192).",
)
@options.context_size
@options.template
@options.sampling
@options.draft
@options.tokenizer
@options.engine
@options.distributed
def serve(model: str, host: str, port: int, api_key: str | None, cache_ram: int | None, **params: Any) -> None:
    """Serve OpenAI's and Anthropic's HTTP APIs. The sampling options are defaults that a request can override."""
    from metal_decode import server
    from metal_decode.runtime.sampling import warn_if_filters_unused
    from metal_decode.server.openai.requests import Defaults

    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise click.UsageError("--api-key is empty, or has space around it")
    origins = list(map(_origin, params["allow_origin"]))
    options.make_sampling(params)  # Refuse bad values before the model loads.
    with server.listen(host, port) as listener:
        session = options.load_session(model, params)
        warn_if_filters_unused(sampling := options.make_sampling(params, session.engine.checkpoint))
        defaults = Defaults(sampling, dict(params["template_var"]), params["parse_special"], params["reasoning_budget"])
        settings = server.ServerSettings(params["parallel"], cache_ram and cache_ram << 20, api_key, defaults, origins)
        running = server.Server(session, listener, settings)
        with running.stopped_by_signals():
            running.run()
    console.say("Stopped.")
