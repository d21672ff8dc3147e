"""A prompt or a chat, and its options, made into a run that is ready to start. Any thread may do this."""

import logging
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from metal_decode.errors import InputError, ModelError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.replies.calls import FORMATS
from metal_decode.replies.dialect import Dialect
from metal_decode.replies.lark import SPACE, Grammar
from metal_decode.replies.masks import Lexicon, Masks
from metal_decode.replies.reader import Reader
from metal_decode.replies.tools import Schema, Tool, read_tools
from metal_decode.runtime import steps
from metal_decode.runtime.generation import Rules, Transcript
from metal_decode.runtime.sampling import Sampling
from metal_decode.runtime.scores import MOST_ALTERNATIVES, Score
from metal_decode.text.chat import Prompt, Template
from metal_decode.text.messages import Message, as_data
from metal_decode.text.stream import TextStream
from metal_decode.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    max_tokens: int | None
    sampling: Sampling
    stop: str | Sequence[str]
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 0:
            raise InputError(f"the token limit is {self.max_tokens}; give 0 or more, or leave it out for no limit")
        if self.logprobs is not None and not 0 <= operator.index(self.logprobs) <= MOST_ALTERNATIVES:
            raise InputError(f"logprobs is {self.logprobs}; give from 0 to {MOST_ALTERNATIVES} alternatives")
        if not isinstance(self.json_schema, Mapping | None):
            raise InputError('the JSON schema is not an object; give one, such as {"type": "object"}')

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    @property
    def schema(self) -> Schema | None:
        return None if self.json_schema is None else as_data(self.json_schema, "the schema's values")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Message] = ()
    template_vars: Mapping[str, object] = field(default_factory=dict)
    must_call: bool = False
    callable: Sequence[str] | None = None  # The names of the only tools that may be called.
    one_call: bool = False
    parse_special: bool = False  # Whether control tokens that the messages spell are parsed.


class Asking:
    def __init__(self, checkpoint: Checkpoint, template: str | None) -> None:
        self._checkpoint, self._template = checkpoint, template
        self.context_length = checkpoint.config.context_length
        self._lexicons: dict[tuple[int, ...], Lexicon] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._checkpoint.vocabulary)

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.context_length, self._template)

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect.of(self.template, self.tokenizer)

    def ids(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, bytes | bytearray):
            raise InputError("the prompt is bytes; decode it, or give a list of ids")
        if isinstance(prompt, str):
            self.tokenizer.require_room(prompt, self.context_length)
            prompt = self.tokenizer.encode(prompt)
        tokens = [operator.index(token) for token in prompt]
        steps.require_prompt(replace(self._checkpoint.config, context_length=self.context_length), tokens)
        return tokens

    def completion(self, prompt: str | Sequence[int], request: Request) -> Transcript:
        return self.completion_choices([self.ids(prompt)], [request])[0]

    def completion_choices(self, prompts: Sequence[list[int]], requests: Sequence[Request]) -> list[Transcript]:
        """One run for each request on each prompt. The requests differ only in their seeds."""
        first, masks = requests[0], None
        if (schema := first.schema) is not None:
            rules = Grammar()
            masks = self._masks(rules.text(f"{SPACE} {rules.json(schema)}"), {})
        return [
            self._run(tokens, request, self._stream(tokens, request), masks)
            for tokens in prompts
            for request in requests
        ]

    def _stream(self, tokens: list[int], request: Request) -> TextStream | None:
        try:
            return TextStream(self.tokenizer, request.stops, starts_text=tokens == [self.tokenizer.vocabulary.bos])
        except ModelError as error:
            if request.stop:
                raise
            _log.warning("There will be ids but no text: %s.", str(error).partition(";")[0])
            return None

    def chat(self, chat: Chat, request: Request) -> tuple[Transcript, Reader]:
        return self.chat_choices(chat, [request])[0]

    def chat_choices(self, chat: Chat, requests: Sequence[Request]) -> list[tuple[Transcript, Reader]]:
        """The requests differ only in their seeds, so the prompt is rendered once and the grammar compiled once."""
        tools, dialect, first = self._tools(chat), self.dialect, requests[0]
        offered = [tool.offered for tool in tools]
        prompt = self.template.render(chat.messages, offered, chat.template_vars, chat.parse_special, dialect.thoughts)
        tokens, shown, stops = self.ids(prompt.tokens), dict(dialect.shown), [*first.stops, *self.template.stops]
        grammar = self._grammar(chat, prompt, tools, first.schema)
        masks = self._masks(grammar, shown) if grammar else None
        return [
            (
                self._run(tokens, request, TextStream(self.tokenizer, stops, not prompt.started, shown), masks),
                Reader(dialect, prompt, tools, chat.one_call),
            )
            for request in requests
        ]

    def described(self, score: Score) -> dict[str, Any]:
        """In the form of OpenAI's chat, with llama-server's ids. Without a tokenizer, a token has no text."""

        def entry(token: int, logprob: float) -> dict[str, Any]:
            try:
                piece = self.tokenizer.piece(token)
            except ModelError:
                piece = b""
            return {"id": token, "token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

        return entry(score.token, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}

    def _tools(self, chat: Chat) -> list[Tool]:
        tools = read_tools(chat.tools)
        if tools and not (self.dialect.calls and "tools" in self.template.tool_source):
            known = ", ".join(dict.fromkeys(each.name for each in FORMATS))
            raise InputError(
                f"tools cannot be used with {self._checkpoint.name}, whose chat template has no form of call that we "
                f"can parse ({known}); leave them out, or choose another model or --template"
            )
        if unknown := set(chat.callable or ()) - {tool.name for tool in tools}:
            raise InputError(f"tool_choice names {min(unknown)[:128]}, which is not among the tools; add it")
        if chat.must_call and not tools:
            raise InputError("tool_choice asks for a call, and there are no tools; give some")
        return tools

    def _grammar(self, chat: Chat, prompt: Prompt, tools: list[Tool], schema: Schema | None) -> str | None:
        chosen = [tool for tool in tools if chat.callable is None or tool.name in chat.callable]
        if schema is None and not chat.must_call and chosen == tools and not any(tool.strict for tool in tools):
            return None
        if prompt.started:
            raise InputError("a started answer cannot be held to a schema or a tool; end with the user's message")
        return self.dialect.grammar(prompt, schema, chosen, chat.must_call)

    def _masks(self, grammar: str, shown: Mapping[int, str]) -> Masks:
        if (key := tuple(shown)) not in self._lexicons:
            size, ends = self._checkpoint.config.vocab_size, self._checkpoint.end_tokens
            self._lexicons[key] = Lexicon(self.tokenizer, size, ends, shown)
        return self._lexicons[key].masks(grammar)

    def _run(self, prompt: list[int], request: Request, stream: TextStream | None, masks: Masks | None) -> Transcript:
        checkpoint, room = self._checkpoint, self.context_length - len(prompt) + 1  # The last token is never fed back.
        if request.ignore_eos and masks:
            raise InputError("an answer that is held to a schema or a tool must end; leave out ignore_eos")
        steps.require_ids(checkpoint.config, request.bias)
        suppressed = checkpoint.vocabulary.suppressed if checkpoint.vocabulary else ()
        barred = dict.fromkeys([*suppressed, *(checkpoint.end_tokens if request.ignore_eos else ())], -math.inf)
        count = room if request.max_tokens is None else min(request.max_tokens, room)
        rules = Rules(
            sampling=request.sampling,
            count=count,
            at_count="length" if count == request.max_tokens else "context",
            end_tokens=checkpoint.end_tokens,
            bias={**request.bias, **barred},
            allowed=masks.copy().after if masks else None,
            alternatives=request.logprobs,
            stream=stream,
        )
        return Transcript(prompt, rules)
