"""Choose a model's chat template, and render messages into a prompt with it."""

import logging
import os
import re
import secrets
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from metal_decode.chat import escaping, go_template
from metal_decode.chat.builtin_templates import BUILTIN_TEMPLATES, inferred_name
from metal_decode.chat.jinja_template import JinjaTemplate
from metal_decode.chat.messages import Message, Messages, as_data, normalized, with_calls_as_text
from metal_decode.errors import InputError, ModelError
from metal_decode.formats.checkpoint import Vocabulary
from metal_decode.tokenizer import Tokenizer
from metal_decode.utils import files, sandbox

_log = logging.getLogger(__name__)

_NAME = re.compile(r"[\w.-]+")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "chat_template")
# Placeholders, which are random so that no real message contains them.
_END_OF_PREFILL, _CALL_LIST_TAG = secrets.token_hex(8), secrets.token_hex(8)
_BUILTIN_NAMES = ", ".join(BUILTIN_TEMPLATES)
_REMEDY = f"give --template a Jinja file, or one of {_BUILTIN_NAMES}"


class NoTemplateError(InputError):
    """The model cannot chat without `--template`, although it can complete a raw prompt."""


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    tokens: list[int]
    prefill: str  # The assistant prefill: the start of the answer, with which `text` ends.


def read_template(spec: str | os.PathLike[str]) -> str:
    """Resolve `--template` to a built-in template's name, or to the text of a file."""
    if isinstance(spec, str) and spec in BUILTIN_TEMPLATES:
        return spec
    path = files.expand_user(spec)
    if _NAME.fullmatch(os.fspath(spec)) and not os.path.exists(path):  # noqa: PTH110 (Path's raises on a long name)
        raise InputError(f"there is no template {str(spec)[:100]}; give a Jinja file, or one of {_BUILTIN_NAMES}")
    if "{" not in (source := files.read_text(path)) and source.strip() not in BUILTIN_TEMPLATES:
        raise InputError(f"{path} holds no Jinja template; give one, or one of {_BUILTIN_NAMES}")
    return source


def _token_variables(vocabulary: Vocabulary) -> dict[str, str | None]:
    """The variables that transformers defines for every chat."""
    named = {"bos": vocabulary.bos, "eos": vocabulary.eos, **dict(vocabulary.template_tokens)}
    defined: dict[str, str | None] = {"documents": None, "bos_token": "", "eos_token": ""}
    return defined | {f"{role}_token": vocabulary.tokens[token] for role, token in named.items() if token is not None}


def _modelfile_template(vocabulary: Vocabulary, controls: list[str]) -> str | None:
    """Translate the Modelfile's TEMPLATE to Jinja, if the GGUF's template is missing or lacks some of its text."""
    gguf_template, source = vocabulary.chat_template, vocabulary.modelfile.template
    if re.fullmatch(r"\s*(\{\{-? *\.Prompt *-?\}\}\s*)?", source):  # Ollama's default, for a model with no format.
        return None
    added = go_template.literal_texts(source, controls)
    if gguf_template:
        gguf_source = BUILTIN_TEMPLATES[gguf_template].source() if gguf_template in BUILTIN_TEMPLATES else gguf_template
        rendered = JinjaTemplate(gguf_source, _token_variables(vocabulary)).sample_prompts()
        if not (added := [text for text in added if text not in rendered]):
            return None
    if not (translated := go_template.to_jinja(source)):
        lost = f", and its text {added[0][:60]!r} would be lost" if added else ""
        raise NoTemplateError(f"we cannot translate the TEMPLATE in Ollama's Modelfile to Jinja{lost}; {_REMEDY}")
    return translated


def _model_template(tokenizer: Tokenizer) -> str:
    """The Jinja source or the name of the model's own chat format."""
    vocabulary, controls = tokenizer.vocabulary, tokenizer.control_texts()
    if template := _modelfile_template(vocabulary, controls) or vocabulary.chat_template:
        return template
    if not (name := inferred_name(controls, is_tekken=vocabulary.model == "gpt2")):
        raise NoTemplateError(f"the model has no chat template, and its control tokens suggest none; {_REMEDY}")
    _log.warning("The model has no chat template, so we use %s, whose control tokens it has.", name)
    return name


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, context_length: int, override: str | None = None) -> None:
        """`override` comes from `read_template`, and replaces the model's template."""
        self._tokenizer, self._context_length, vocabulary = tokenizer, context_length, tokenizer.vocabulary
        source = override or _model_template(tokenizer)
        builtin = BUILTIN_TEMPLATES.get(name := source.strip())
        if _NAME.fullmatch(name) and not builtin:
            raise ModelError(f"the model's chat template is only a name that we do not know, {name[:40]}; {_REMEDY}")
        self.source = builtin.source() if builtin else source
        is_from_gguf = source == vocabulary.chat_template and not override
        self.tool_source = vocabulary.tool_template if is_from_gguf and vocabulary.tool_template else self.source
        # A built-in template's end of turn is a stop string, because the vocabulary may have no token for it.
        self.stops = (builtin.ending, *vocabulary.modelfile.stops) if builtin else vocabulary.modelfile.stops
        defined = _token_variables(vocabulary)
        self._jinja = {text: JinjaTemplate(text, defined) for text in (self.source, self.tool_source)}
        self._escaper = escaping.Escaper(tokenizer.control_texts(), self.source + self.tool_source)

    def uses(self, variable: str) -> bool:
        return variable in self.source or variable in self.tool_source

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] = (),
        variables: Mapping[str, object] | None = None,
        parse_special: bool = False,
        reasoning_tags: Collection[str] = (),
        call_list_tag: str = "",
        context_length: int = 0,
    ) -> ChatPrompt:
        """Render the prompt for the assistant's next turn. If the last message is the assistant's, continue it.

        Unless `parse_special`, control tokens in messages are encoded as text. The exception is `reasoning_tags` in
        the assistant's messages, because the model wrote those itself. If the template shows no tool calls,
        earlier calls become the assistant's text: after `call_list_tag`, if the model writes its calls as a list.
        A prompt far longer than `context_length`, by default the model's, is refused.
        """
        context_length = context_length or self._context_length
        context = as_data(variables or {}, "the template's variables")
        if not isinstance(context, dict) or context.keys() & _RESERVED_VARIABLES:
            raise InputError(f"a template's variables are a dict without {', '.join(_RESERVED_VARIABLES)}; give one")
        turns = self._with_modelfile(normalized(messages))
        for turn in turns:  # Refuse a huge message before the template runs into its limit on characters.
            if len(turn["content"]) > sandbox.MAX_CHARACTERS // 4:
                self._tokenizer.require_room(turn["content"], context_length)
        ends_with_answer = turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
        started = turns[-1]["content"] if ends_with_answer else ""
        if ends_with_answer and not started and turns.pop().get("reasoning_content"):
            raise InputError("started reasoning cannot be continued; put it in content after its opening tag")
        context |= {"tools": list(tools) or None, "add_generation_prompt": not started}
        jinja = self._jinja[self.tool_source if tools else self.source]
        if call_list_tag and "tool_calls" not in jinja.source:
            turns = [with_calls_as_text(turn, _CALL_LIST_TAG) for turn in turns]
        turns = jinja.fitted(turns, context)
        if not parse_special:
            turns, context = self._escaped(turns, context, reasoning_tags)
        if started:
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}{_END_OF_PREFILL} "}
        text = jinja.render(turns, context).replace(_CALL_LIST_TAG, call_list_tag)
        if started:
            text, found, after = text.rpartition(_END_OF_PREFILL)
            if not found:
                raise InputError("the chat template leaves out the started answer; end with the user's message")
            text = text if after.startswith(" ") else text.rstrip()  # As transformers does.
        return self._prompt(escaping.segments(text), started, context_length)

    def _with_modelfile(self, turns: Messages) -> Messages:
        """Prepend the Modelfile's messages. As in Ollama, a chat's own system message replaces the Modelfile's."""
        modelfile = self._tokenizer.vocabulary.modelfile
        opening = [{"role": role, "content": content} for role, content in modelfile.messages]
        if turns[0]["role"] in ("system", "developer"):
            return [turns[0], *opening, *turns[1:]]
        system = [{"role": "system", "content": modelfile.system}] if modelfile.system else []
        return [*system, *opening, *turns]

    def _escaped(
        self, turns: Messages, variables: dict[str, Any], tags: Collection[str]
    ) -> tuple[Messages, dict[str, Any]]:
        escaped = self._escaper.escaped
        allowed = {*tags, *(tag.rstrip(string.ascii_letters) for tag in tags)}  # "<|channel>thought" -> "<|channel>"
        answers = iter(escaped([turn for turn in turns if turn["role"] == "assistant"], allowed))
        others = iter(escaped([turn for turn in turns if turn["role"] != "assistant"]))
        tokens = {name: value for name, value in variables.items() if name.endswith("_token")}  # Such as bos_token.
        return [next(answers if turn["role"] == "assistant" else others) for turn in turns], escaped(variables) | tokens

    def _prompt(self, segments: list[str], started: str, context_length: int) -> ChatPrompt:
        """Encode the prompt with one BOS, whether the template adds it, the tokenizer does, or both."""
        self._tokenizer.require_room(text := "".join(segments), context_length)
        tokens, prefix = self._tokenizer.encode_segments(segments), self._tokenizer.prefix
        return ChatPrompt(text, tokens if tokens[:1] == prefix else prefix + tokens, started)
