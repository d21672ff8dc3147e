"""Parses a request's body. Each field is honoured, refused, known not to change the answer, or named in the log."""

import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import TypeVar

import msgspec

from metal_decode.errors import first_line
from metal_decode.runtime.sampling import PENALTY_WINDOW
from metal_decode.server.errors import ApiError
from metal_decode.server.json_output import Object

_log = logging.getLogger(__name__)

T = TypeVar("T")
_MAX_NOTES = 256

# Fields that cannot change the answer: labels, and hints about storage, speed and the stream's format.
_IGNORED = frozenset(
    """user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention prediction keep_alive
    id_slot timings_per_token return_token_ids return_progress mirostat_tau mirostat_eta""".split()  # noqa: SIM905
)
# Fields of OpenAI, llama-server and vLLM that would change the answer, each with the value that turns it off.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_tokens", "n_probs"], 0),
    **dict.fromkeys(["best_of", "typical_p", "tfs_z", "length_penalty"], 1),
    **dict.fromkeys(["suffix", "grammar", "chat_template", "guided_regex", "guided_grammar"], ""),
    **{name: [] for name in ("stop_token_ids", "functions", "lora", "bad_words", "allowed_token_ids", "documents")},
    **dict.fromkeys(["json_schema", "guided_json", "guided_choice", "structured_outputs", "function_call", "audio"]),
    **dict.fromkeys(["web_search_options", "truncate_prompt_tokens", "prompt_logprobs"]),
    **dict.fromkeys(["echo", "use_beam_search", "include_stop_str_in_output"], False),
    **{"modalities": ["text"], "repeat_last_n": PENALTY_WINDOW, "top_n_sigma": -1, "reasoning_format": "auto"},
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], True),
}

_noted: set[str] = set()


def note_ignored(what: str, name: object) -> None:
    """Say once that requests hold something that we ignore. After many, say nothing, so that the log stays small."""
    if (message := f"{what} {str(name)[:64]!a}") not in _noted and len(_noted) < _MAX_NOTES:
        _noted.add(message)
        _log.warning("Requests have %s, which this server ignores.", message)


def converted(value: object, kind: type[T], path: str | None = None) -> T:
    """`path` names the field that holds the value."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        match = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        where = f"an item of {path}" if path else "the request"
        raise ApiError(
            400, f"{where} is not valid ({first_line(error)}); correct it", path or (match and match[1])
        ) from None


def parse_body(
    data: bytes, kind: type[T], ignored: Collection[str] = (), refused: Mapping[str, str] | None = None
) -> T:
    """`ignored` has an API's own fields that change nothing. `refused` has those that it cannot honour, with why."""
    try:
        decoded = msgspec.json.decode(data.decode(json.detect_encoding(data)), type=Object)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object ({first_line(error)}); send one") from None
    fields = {name: value for name, value in decoded.items() if value is not None}
    if fields.get("ignore_eos") is True:  # Benchmarks send both, and the answer is then as long as it may be.
        fields.pop("min_tokens", None)
    for name in fields.keys() - {*kind.__struct_fields__, *_IGNORED, *ignored}:  # type: ignore[attr-defined]
        if refused and name in refused:
            if fields[name]:
                raise ApiError(400, f"the field {name} is not supported, because {refused[name]}", name)
        elif name not in _UNSUPPORTED:
            note_ignored("the unknown field", name)
        elif fields[name] != _UNSUPPORTED[name]:
            raise ApiError(400, f"the field {name} is not supported; leave it out", name)
    return converted(fields, kind)


def placeholder(kind: object) -> str:
    """Text in place of an image or a file. Agents keep one in the history, so a refusal would end the conversation."""
    note_ignored("content of the type", kind)
    return f"[{str(kind)[:40]} left out: this model reads only text]"
