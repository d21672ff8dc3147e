"""Validates, templates and tokenizes a request, and sets up structured output. Any thread may call it."""

import logging
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from metal_decode.chat.format import ChatFormat
from metal_decode.chat.messages import Message, as_data
from metal_decode.chat.output_parser import OutputParser
from metal_decode.chat.reasoning_budget import ReasoningBudget
from metal_decode.chat.template import ChatPrompt, ChatTemplate
from metal_decode.chat.tool_formats import TOOL_CALL_FORMATS
from metal_decode.chat.tools import Tool, read_tools
from metal_decode.errors import InputError, ModelError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.grammar.builder import SPACE, GrammarBuilder
from metal_decode.grammar.matcher import GrammarMatcher, GrammarVocab
from metal_decode.grammar.schemas import Schema, only_structure
from metal_decode.runtime import decode_loop
from metal_decode.runtime.generation import DecodeConfig, RequestState
from metal_decode.runtime.logprobs import MAX_TOP_LOGPROBS, TokenLogprob
from metal_decode.runtime.sampling import Sampling
from metal_decode.tokenizer import Tokenizer
from metal_decode.tokenizer.detokenizer import Detokenizer

_log = logging.getLogger(__name__)
_COUNTED_TOKENS = 262_144  # `count_tokens` takes a prompt of at least twice this length.


@dataclass(frozen=True)
class GenerationParams:
    max_tokens: int | None
    sampling: Sampling
    stop: str | Sequence[str]
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 0:
            raise InputError(f"the token limit is {self.max_tokens}; give 0 or more, or leave it out for no limit")
        if self.logprobs is not None and not 0 <= operator.index(self.logprobs) <= MAX_TOP_LOGPROBS:
            raise InputError(f"logprobs is {self.logprobs}; give from 0 to {MAX_TOP_LOGPROBS} alternatives")
        if not isinstance(self.json_schema, Mapping | None):
            raise InputError('the JSON schema is not an object; give one, such as {"type": "object"}')

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    @property
    def schema(self) -> Schema | None:
        return None if self.json_schema is None else as_data(self.json_schema, "the schema's values")


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: Sequence[Message] = ()
    template_vars: Mapping[str, object] = field(default_factory=dict)
    tool_required: bool = False
    allowed_tools: Sequence[str] | None = None  # The names of the only tools that may be called.
    single_tool_call: bool = False
    parse_special: bool = False  # Whether control tokens written in the messages are parsed as such.
    reasoning_budget: int | None = None  # The most tokens of reasoning.


class InputProcessor:
    def __init__(self, checkpoint: Checkpoint, template: str | None) -> None:
        self._checkpoint, self._template = checkpoint, template
        self.context_length = checkpoint.config.context_length
        self._grammar_vocabs: dict[tuple[int, ...], GrammarVocab] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._checkpoint.vocabulary)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.context_length, self._template)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat.of(self.template, self.tokenizer)

    def ids(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, bytes | bytearray):
            raise InputError("the prompt is bytes; decode it, or give a list of ids")
        if isinstance(prompt, str):
            self.tokenizer.require_room(prompt, self.context_length)
            prompt = self.tokenizer.encode(prompt)
        tokens = [operator.index(token) for token in prompt]
        decode_loop.require_prompt(replace(self._checkpoint.config, context_length=self.context_length), tokens)
        return tokens

    def completion(self, prompt: str | Sequence[int], params: GenerationParams) -> RequestState:
        return self.completion_choices([self.ids(prompt)], [params])[0]

    def completion_choices(self, prompts: list[list[int]], choices: list[GenerationParams]) -> list[RequestState]:
        """Return a state for each choice of each prompt. The choices differ only in their seeds."""
        first, matcher = choices[0], None
        if (schema := first.schema) is not None:
            builder = GrammarBuilder()
            matcher = self._matcher(builder.text(f"{SPACE} {builder.json(schema)}"), {})
        return [
            self._request_state(tokens, params, self._detokenizer(tokens, params), matcher)
            for tokens in prompts
            for params in choices
        ]

    def _detokenizer(self, tokens: list[int], params: GenerationParams) -> Detokenizer | None:
        try:
            return Detokenizer(self.tokenizer, params.stops, starts_text=tokens == [self.tokenizer.vocabulary.bos])
        except ModelError as error:
            if params.stop:
                raise
            _log.warning("The output will have token ids but no text: %s.", str(error).partition(";")[0])
            return None

    def chat_choices(
        self, chat: ChatRequest, params: list[GenerationParams]
    ) -> list[tuple[RequestState, OutputParser]]:
        """Return a state and a parser per choice. Choices differ only in their seeds, and share a compiled grammar."""
        tools, chat_format, first = self._tools(chat), self.chat_format, params[0]
        prompt = self._render(chat, tools)
        tokens, preserved_tokens = self.ids(prompt.tokens), dict(chat_format.preserved_tokens)
        matcher, results = self._chat_matcher(chat, prompt, tools, first.schema), []
        for choice in params:
            span = chat_format.reasoning_span(prompt)
            text = Detokenizer(
                self.tokenizer, first.stops, not prompt.prefill, preserved_tokens, span, self.template.stops
            )
            state = self._request_state(tokens, choice, text, matcher)
            if chat.reasoning_budget is not None and chat_format.reasons:
                closing, size = self.tokenizer.encode(span.closing, add_bos=False), self._checkpoint.config.vocab_size
                budget = ReasoningBudget(
                    chat.reasoning_budget, text.without_stops(), closing, size, state.config.allowed
                )
                state.config = replace(state.config, allowed=budget.allowed_after)
            results.append((state, OutputParser(chat_format, prompt, tools, chat.single_tool_call, bool(matcher))))
        return results

    def count_tokens(self, chat: ChatRequest) -> int:
        """Count the tokens of the chat's prompt, which need not fit the context."""
        return len(self._render(chat, self._tools(chat), max(self.context_length, _COUNTED_TOKENS)).tokens)

    def _render(self, chat: ChatRequest, tools: list[Tool], context_length: int = 0) -> ChatPrompt:
        offered, tags, calls = (
            [tool.definition for tool in tools],
            self.chat_format.reasoning_tags,
            self.chat_format.tool_calls,
        )
        list_tag = calls.start if calls and calls.is_list else ""
        return self.template.render(
            chat.messages, offered, chat.template_vars, chat.parse_special, tags, list_tag, context_length
        )

    def format_logprob(self, result: TokenLogprob) -> dict[str, Any]:
        """Return OpenAI's chat format, plus llama-server's `id`. Without a tokenizer, a token has no text."""

        def entry(token: int, logprob: float) -> dict[str, Any]:
            try:
                piece = self.tokenizer.piece(token)
                text = piece.decode(errors="replace") or self.tokenizer.token_text(token)
            except ModelError:
                piece, text = b"", ""
            return {"id": token, "token": text, "bytes": list(piece), "logprob": logprob}

        return entry(result.token, result.logprob) | {"top_logprobs": [entry(*item) for item in result.top]}

    def _tools(self, chat: ChatRequest) -> list[Tool]:
        tools = read_tools(chat.tools)
        if tools and not (self.chat_format.tool_calls and "tools" in self.template.tool_source):
            known = ", ".join(dict.fromkeys(call_format.name for call_format in TOOL_CALL_FORMATS))
            cause = f"tools cannot be used with {self._checkpoint.name}, whose chat template has no tool call format"
            remedy = "leave them out, or choose another model or --template"
            raise InputError(f"{cause} that we can parse ({known}); {remedy}")
        if unknown := set(chat.allowed_tools or ()) - {tool.name for tool in tools}:
            raise InputError(f"tool_choice names {min(unknown)[:128]}, which is not among the tools; add it")
        if chat.tool_required and not tools:
            raise InputError("tool_choice asks for a call, and there are no tools; give some")
        return tools

    def _chat_matcher(
        self, chat: ChatRequest, prompt: ChatPrompt, tools: list[Tool], schema: Schema | None
    ) -> GrammarMatcher | None:
        allowed = [tool for tool in tools if chat.allowed_tools is None or tool.name in chat.allowed_tools]
        if schema is None and not chat.tool_required and allowed == tools and not any(tool.strict for tool in tools):
            return None
        if prompt.prefill:
            raise InputError("a schema or a tool cannot constrain a started answer; end with the user's message")

        def compiled(allowed: list[Tool]) -> GrammarMatcher:
            grammar = self.chat_format.grammar(prompt, schema, allowed, chat.tool_required)
            return self._matcher(grammar, dict(self.chat_format.preserved_tokens))

        try:
            return compiled(allowed)
        except InputError:  # A tool that is not strict is held only to what can be enforced.
            loose = [
                tool if tool.strict else replace(tool, parameters=only_structure(tool.parameters)) for tool in allowed
            ]
            if loose == allowed:
                raise
            return compiled(loose)

    def _matcher(self, grammar: str, preserved_tokens: Mapping[int, str]) -> GrammarMatcher:
        if (key := tuple(preserved_tokens)) not in self._grammar_vocabs:
            size, ends = self._checkpoint.config.vocab_size, self._checkpoint.end_tokens
            self._grammar_vocabs[key] = GrammarVocab(self.tokenizer, size, ends, preserved_tokens)
        return self._grammar_vocabs[key].matcher(grammar)

    def _request_state(
        self, prompt: list[int], params: GenerationParams, decoder: Detokenizer | None, matcher: GrammarMatcher | None
    ) -> RequestState:
        checkpoint = self._checkpoint
        if params.ignore_eos and matcher:
            raise InputError("an answer that a schema or a tool constrains must end; leave out ignore_eos")
        decode_loop.require_ids(checkpoint.config, params.logit_bias)
        suppressed = checkpoint.vocabulary.suppressed if checkpoint.vocabulary else ()
        banned = dict.fromkeys([*suppressed, *(checkpoint.end_tokens if params.ignore_eos else ())], -math.inf)
        context_left = self.context_length - len(prompt) + 1  # The last token is never fed back.
        count = context_left if params.max_tokens is None else min(params.max_tokens, context_left)
        config = DecodeConfig(
            sampling=params.sampling,
            max_tokens=count,
            limit_reason="length" if count == params.max_tokens else "context",
            end_tokens=checkpoint.end_tokens,
            logit_bias={**params.logit_bias, **banned},
            allowed=matcher.copy().allowed_after if matcher else None,
            top_logprobs=params.logprobs,
            detokenizer=decoder,
        )
        return RequestState(prompt, config)
