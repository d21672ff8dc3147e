"""Request bodies. Each field is honoured, refused, or known not to change the answer."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from metal_decode.errors import first_line
from metal_decode.runtime.sampling import PENALTY_WINDOW, Sampling
from metal_decode.server.errors import ApiError
from metal_decode.serving.input_processor import ChatRequest, GenerationParams, InputProcessor

MAX_CHOICES = 256  # Prompts times `n`.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 256

# Fields that cannot change the answer: labels, and hints about storage, speed and the stream's format.
_IGNORED_FIELDS = frozenset(
    """user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention prediction keep_alive
    id_slot timings_per_token return_token_ids return_progress mirostat_tau mirostat_eta""".split()  # noqa: SIM905
)
# Unsupported fields, each with the value that turns it off. Any other value is refused.
_UNSUPPORTED_FIELDS: dict[str, object] = {
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_tokens", "n_probs"], 0),
    **dict.fromkeys(["best_of", "typical_p", "tfs_z", "length_penalty"], 1),
    **{"suffix": "", "modalities": ["text"], "repeat_last_n": PENALTY_WINDOW, "echo": False},
    **{"grammar": "", "stop_token_ids": [], "functions": [], "skip_special_tokens": True, "reasoning_format": "auto"},
}

Count = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(max_length=_MAX_STOP_LENGTH)]
Object = dict[str, Any]


@dataclass(frozen=True)
class Defaults:
    """Values from the command line for the fields that a request leaves out."""

    sampling: Sampling
    template_vars: Mapping[str, object]
    parse_special: bool = False


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object | None = None
    schema: Object | None = None  # llama-server's extension.


class Body(Struct, forbid_unknown_fields=True, kw_only=True):
    model: str = ""  # Ignored: the server has one model.
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n_predict: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    stop: Stop | Annotated[list[Stop], Meta(max_length=_MAX_STOPS)] = []
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    response_format: _ResponseFormat | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None

    def params(self, defaults: Defaults, logprobs: int | None, max_tokens: int | None = None) -> list[GenerationParams]:
        """Return the parameters of each of the `n` choices. `max_tokens` applies if the request sets no limit."""
        if (limit := _one_of(self, "max_completion_tokens", "max_tokens", "n_predict")) is None:
            limit = max_tokens
        sampling = self._sampling(defaults.sampling)
        bias = {token: -math.inf if amount == -100 else amount for token, amount in self.logit_bias.items()}
        first = GenerationParams(limit, sampling, self.stop, logprobs, self._schema(), bias, self.ignore_eos)
        seeds = (None if sampling.seed is None else (sampling.seed + index) % 2**64 for index in range(self.n))
        return [replace(first, sampling=replace(sampling, seed=seed)) for seed in seeds]

    def _sampling(self, default: Sampling) -> Sampling:
        fields: dict[str, Any] = {
            "temp": self.temperature,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": math.ulp(0) if self.top_p == 0 else self.top_p,
            "min_p": self.min_p,
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % 2**64,  # -1 is llama-server's "unset".
            "repeat_penalty": _one_of(self, "repeat_penalty", "repetition_penalty"),
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
        }
        sampling = replace(default, **{name: value for name, value in fields.items() if value is not None})
        # These fields do nothing under the greedy default, so they switch the temperature to OpenAI's default of 1.
        has_filter = fields["top_k"] or self.min_p or (fields["top_p"] or 1) < 1
        samples = self.n > 1 or fields["seed"] is not None or has_filter
        return replace(sampling, temp=1.0) if samples and self.temperature is None and not default.temp else sampling

    def _schema(self) -> Object | None:
        requested = self.response_format or _ResponseFormat("text")
        schema = requested.schema if requested.json_schema is None else requested.json_schema.get("schema")
        if requested.type == "json_object":
            return schema or {"type": "object"}
        if (requested.type == "json_schema") != isinstance(schema, dict):
            example = '{"type": "json_schema", "json_schema": {"schema": ...}}'
            raise ApiError(400, f"response_format does not fit its type; give {example}", "response_format")
        return schema


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    echo: bool = False
    logprobs: Count | bool = False

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids = [item for item in self.prompt if isinstance(item, int)]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if ids and prompts:
            raise ApiError(400, "prompt mixes ids with texts; give one prompt, or a list of prompts", "prompt")
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"there are more than {MAX_CHOICES} choices; send fewer prompts", "prompt")
        return prompts or [ids]

    @property
    def n_top_logprobs(self) -> int | None:
        return None if self.logprobs is False else int(self.logprobs)


class _Name(Struct):
    name: str


class _Function(Struct, tag="function"):
    function: _Name


class _Subset(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Function], Meta(min_length=1)]


class _AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: _Subset


class ChatBody(Body, kw_only=True):
    messages: list[Object]
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: list[Object] = []
    tool_choice: Literal["none", "auto", "required"] | _Function | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None

    @property
    def n_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def chat(self, defaults: Defaults, processor: InputProcessor) -> ChatRequest:
        if any(message.get("role") not in _ROLES for message in self.messages):
            raise ApiError(400, f"a message has no known role; give one of {', '.join(_ROLES)}", "messages")
        variables = {**defaults.template_vars, **self._reasoning_vars(processor), **self.chat_template_kwargs}
        choice, tools = self.tool_choice, [] if self.tool_choice == "none" else self.tools
        chat = ChatRequest(self.messages, tools, variables, parse_special=defaults.parse_special)
        if isinstance(choice, _Function):
            return replace(chat, tool_required=True, allowed_tools=[choice.function.name], single_tool_call=True)
        if isinstance(choice, _AllowedTools):
            chat = replace(chat, allowed_tools=[tool.function.name for tool in choice.allowed_tools.tools])
            choice = choice.allowed_tools.mode
        return replace(chat, tool_required=choice == "required", single_tool_call=not self.parallel_tool_calls)

    def _reasoning_vars(self, processor: InputProcessor) -> dict[str, object]:
        effort, uses = self.reasoning_effort, processor.template.uses
        if effort == "none" and uses("enable_thinking"):
            return {"enable_thinking": False}
        if effort and uses("reasoning_effort") and (effort != "none" or uses("'none'") or uses('"none"')):
            return {"reasoning_effort": effort}
        if effort is None or (
            effort == "none" and not uses("reasoning_effort") and not uses(processor.chat_format.reasoning_tags[0])
        ):
            return {}
        message = f"this model's template cannot set reasoning_effort to {effort[:20]}; leave that out"
        raise ApiError(400, message, "reasoning_effort")


def _one_of(body: Body, *names: str) -> Any:
    values = {getattr(body, name) for name in names} - {None}
    if len(values) > 1:
        raise ApiError(400, f"{' and '.join(names)} differ; give one of them", names[0])
    return next(iter(values), None)


B = TypeVar("B", bound=Body)


def parse_body(data: bytes, kind: type[B]) -> B:
    try:
        decoded = msgspec.json.decode(data.decode(json.detect_encoding(data)), type=Object)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object ({first_line(error)}); send one") from None
    fields = {name: value for name, value in decoded.items() if value is not None and name not in _IGNORED_FIELDS}
    for name in fields.keys() - set(kind.__struct_fields__):
        if fields.pop(name) != _UNSUPPORTED_FIELDS.get(name):
            raise ApiError(400, f"the field {name[:64]} is not supported; leave it out", name[:64])
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        match = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise ApiError(400, f"the request is not valid ({first_line(error)}); correct it", match and match[1]) from None
