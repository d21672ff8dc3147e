"""The request bodies of completions and chat completions. The other APIs turn theirs into a `ChatBody`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from metal_decode.chat.output_parser import OutputParser
from metal_decode.runtime.generation import RequestState
from metal_decode.runtime.sampling import Sampling
from metal_decode.server.errors import ApiError
from metal_decode.server.fields import converted, note_ignored
from metal_decode.server.json_output import Object
from metal_decode.serving.input_processor import ChatRequest, GenerationParams, InputProcessor

MAX_CHOICES = 256  # Prompts times `n`.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 256

Count = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(max_length=_MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=_MAX_STOPS)]
_Limit = Annotated[int, Meta(ge=-2)]  # As in llama-server, -1 and -2 mean no limit.


@dataclass(frozen=True)
class Defaults:
    """Values from the command line for the fields that a request leaves out."""

    sampling: Sampling
    template_vars: Mapping[str, object]
    parse_special: bool = False
    reasoning_budget: int | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _ResponseFormat(Struct, forbid_unknown_fields=True):  # A misspelt `schema` must not pass for no schema.
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Object | None = None
    schema: Object | None = None  # llama-server's extension.


class Body(Struct, kw_only=True):
    model: str = ""  # Ignored: the server has one model.
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    n_predict: _Limit | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    stop: Stop | Stops = []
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
    chat_template_kwargs: Object = {}

    def as_chat(self, **fields: object) -> "ChatBody":
        """Return a chat request that has these fields in OpenAI's form, and this body's sampling and limits."""
        if self.n != 1:
            raise ApiError(400, "this route gives one answer; leave out n, or use /v1/chat/completions", "n")
        own = {name: getattr(self, name) for name in Body.__struct_fields__}
        return converted(own | {name: value for name, value in fields.items() if value is not None}, ChatBody)

    def params(self, defaults: Defaults, logprobs: int | None, max_tokens: int | None = None) -> list[GenerationParams]:
        """Return the parameters of each of the `n` choices. `max_tokens` applies if the request sets no limit."""
        if (limit := _one_of(self, "max_completion_tokens", "max_tokens", "n_predict")) is None:
            limit = max_tokens
        elif limit < 0:
            limit = None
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
    reasoning_effort: str | None = None
    reasoning_budget: Annotated[int, Meta(ge=-1)] | None = None
    thinking_budget_tokens: Annotated[int, Meta(ge=-1)] | None = None  # llama-server's name for it.

    @property
    def n_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def generations(self, defaults: Defaults, processor: InputProcessor) -> list[tuple[RequestState, OutputParser]]:
        return processor.chat_choices(self.chat(defaults, processor), self.params(defaults, self.n_top_logprobs))

    def chat(self, defaults: Defaults, processor: InputProcessor) -> ChatRequest:
        if any(message.get("role") not in _ROLES for message in self.messages):
            raise ApiError(400, f"a message has no known role; give one of {', '.join(_ROLES)}", "messages")
        reasoning_vars = self._reasoning_vars(processor)
        variables = {**defaults.template_vars, **reasoning_vars, **self.chat_template_kwargs}
        choice, tools = self.tool_choice, [] if self.tool_choice == "none" else self.tools
        chat = ChatRequest(self.messages, tools, variables, parse_special=defaults.parse_special)
        budgets = [_one_of(self, "reasoning_budget", "thinking_budget_tokens"), defaults.reasoning_budget]
        if self.reasoning_effort == "none" and not reasoning_vars:  # The template cannot turn the reasoning off.
            budgets.append(0)
        chat = replace(chat, reasoning_budget=min((n for n in budgets if n not in (None, -1)), default=None))
        if isinstance(choice, _Function):
            return replace(chat, tool_required=True, allowed_tools=[choice.function.name], single_tool_call=True)
        if isinstance(choice, _AllowedTools):
            chat = replace(chat, allowed_tools=[tool.function.name for tool in choice.allowed_tools.tools])
            choice = choice.allowed_tools.mode
        return replace(chat, tool_required=choice == "required", single_tool_call=not self.parallel_tool_calls)

    def _reasoning_vars(self, processor: InputProcessor) -> dict[str, object]:
        effort, uses = self.reasoning_effort, processor.template.uses
        if effort is None:
            return {}
        variables: dict[str, object] = {"enable_thinking": effort != "none"} if uses("enable_thinking") else {}
        if uses("reasoning_effort") and (effort != "none" or uses("'none'") or uses('"none"')):
            variables["reasoning_effort"] = effort
        if not variables and effort != "none":  # The model reasons as it always does, or never does.
            note_ignored("a reasoning effort that the template has no place for,", effort)
        return variables


def _one_of(body: Body, *names: str) -> Any:
    values = {getattr(body, name) for name in names} - {None}
    if len(values) > 1:
        raise ApiError(400, f"{' and '.join(names)} differ; give one of them", names[0])
    return next(iter(values), None)
