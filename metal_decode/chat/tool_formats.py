"""The tool-call format of each family: its tags, its parser and its grammar."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from metal_decode.chat.tool_grammars import (
    function_tag_grammar,
    gemma_grammar,
    harmony_grammar,
    json_grammar,
    mistral_grammar,
    xml_grammar,
)
from metal_decode.chat.tool_parsers import (
    GEMMA_QUOTE,
    bare_call,
    function_tag_call,
    gemma_call,
    harmony_call,
    json_call,
    json_list_of_calls,
    mistral_call,
    xml_call,
)
from metal_decode.chat.tools import Tool, ToolCall
from metal_decode.grammar.builder import GrammarBuilder


@dataclass(frozen=True)
class ToolCallFormat:
    name: str
    template_markers: tuple[str, ...]  # A template that contains all of these uses this format.
    start: str  # The tag before a call. Empty if the call is the whole answer.
    end: str  # The tag after a call. Empty if a call runs to the next one, or to the end of the answer.
    parse: Callable[[str, Sequence[Tool]], list[ToolCall]]  # Parses the text between the tags. It may raise anything.
    grammar: Callable[[GrammarBuilder, Tool], str]  # Builds the grammar of the text between the tags.
    special_tokens: tuple[str, ...] = ()  # Delimiters inside a call that may be control tokens.
    parallel_calls: bool = True  # Whether an answer may hold several calls.
    is_list: bool = False  # Whether one start tag opens a JSON list of calls. `grammar` is then for one item.
    other_starts: tuple[str, ...] = ()  # Tags that some models of the family write in place of `start`.
    may_omit_start: bool = False  # Whether its models also write a call as the whole answer, with no tag.
    inner_start: str = ""  # The first tag inside a call, with which it begins if the model forgets `start`.

    @property
    def starts(self) -> tuple[str, ...]:
        return self.start, *self.other_starts


_single_call = partial(ToolCallFormat, parallel_calls=False)
_llama_grammar = partial(json_grammar, key="parameters")
_MISTRAL, _LLAMA = "[TOOL_CALLS]", "<|start_header_id|>"
LLAMA_3 = _single_call("Llama 3", (_LLAMA, "ipython"), "", "", bare_call, _llama_grammar)
HARMONY = _single_call("gpt-oss", ("<|channel|>", "<|message|>"), "", "", harmony_call, harmony_grammar)
# A template gets the first format whose markers it contains.
TOOL_CALL_FORMATS = (
    HARMONY,
    ToolCallFormat(
        "Gemma 4", ("<|tool_call>",), "<|tool_call>", "<tool_call|>", gemma_call, gemma_grammar, (GEMMA_QUOTE,)
    ),
    ToolCallFormat(
        "Qwen 3.5",
        ("<tool_call>", "<function="),
        "<tool_call>",
        "</tool_call>",
        xml_call,
        xml_grammar,
        inner_start="<function=",
    ),
    ToolCallFormat("Hermes", ("<tool_call>",), "<tool_call>", "</tool_call>", json_call, json_grammar),
    ToolCallFormat(
        "Mistral", (_MISTRAL, "[ARGS]"), _MISTRAL, "", mistral_call, mistral_grammar, ("[ARGS]", "[CALL_ID]")
    ),
    ToolCallFormat("Mistral", (_MISTRAL,), _MISTRAL, "", mistral_call, json_grammar, is_list=True),
    # Granite 3's template asks for the control token, but Granite 3.1's small models write the plain tag, or none.
    ToolCallFormat(
        "Granite 3",
        ("<|tool_call|>",),
        "<|tool_call|>",
        "",
        json_list_of_calls,
        json_grammar,
        is_list=True,
        other_starts=("<tool_call>",),
        may_omit_start=True,
    ),
    ToolCallFormat(
        "Llama 3", (_LLAMA, "<function="), "<function=", "</function>", function_tag_call, function_tag_grammar
    ),
    LLAMA_3,
)
