"""A model's chat format: how it delimits reasoning and tool calls, detected from its template and vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

from metal_decode.chat.template import ChatPrompt, ChatTemplate
from metal_decode.chat.tool_formats import HARMONY, LLAMA_3, TOOL_CALL_FORMATS, ToolCallFormat
from metal_decode.chat.tool_grammars import bare_call_schema
from metal_decode.chat.tools import Tool
from metal_decode.grammar.builder import ANY_TEXT, SPACE, GrammarBuilder, either, literal
from metal_decode.grammar.schemas import Schema, moved
from metal_decode.tokenizer import Tokenizer
from metal_decode.tokenizer.reasoning_span import ReasoningSpan

CHANNEL_NAME = "thought"
_REASONING_TAGS = ((f"<|channel>{CHANNEL_NAME}", "<channel|>"), ("[THINK]", "[/THINK]"), ("<think>", "</think>"))


@dataclass(frozen=True)
class ChatFormat:
    reasoning_tags: tuple[str, str]
    has_reasoning: bool  # Whether the template or the vocabulary has the closing reasoning tag.
    tool_calls: ToolCallFormat | None
    preserved_tokens: tuple[tuple[int, str], ...]  # The delimiters that are control tokens, as (id, text).

    @classmethod
    def of(cls, template: ChatTemplate, tokenizer: Tokenizer) -> "ChatFormat":
        source, vocab = template.tool_source, set(tokenizer.vocabulary.tokens)
        tags = next((pair for pair in _REASONING_TAGS if pair[1] in source or pair[1] in vocab), None)
        calls = next(
            (fmt for fmt in TOOL_CALL_FORMATS if all(marker in source for marker in fmt.template_markers)), None
        )
        # We parse neither GLM's format, which has Hermes's outer tags, nor Functionary's, which has Llama 3's roles.
        if "<arg_key>" in source or (calls is LLAMA_3 and ">>>" in source):
            calls = None
        delimiters = [*(tags or ()), *((*calls.starts, calls.end, *calls.special_tokens) if calls else ())]
        preserved = tuple(tokenizer.controls_in(" ".join(delimiters)).items())
        return cls(tags or _REASONING_TAGS[-1], tags is not None, calls, preserved)

    @property
    def reasons(self) -> bool:
        return self.has_reasoning or self.tool_calls is HARMONY

    @property
    def opening_mark(self) -> str:
        """The opening tag, without the name of Gemma's channel, which the model sometimes leaves out."""
        return self.reasoning_tags[0].removesuffix(CHANNEL_NAME)

    def reasoning_span(self, prompt: ChatPrompt) -> ReasoningSpan:
        if self.tool_calls is HARMONY:
            return ReasoningSpan("<|channel|>analysis<|message|>", "<|end|>", is_open=False)
        return ReasoningSpan(self.opening_mark, self.reasoning_tags[1], self.is_thinking(prompt))

    def is_thinking(self, prompt: ChatPrompt) -> bool:
        """Whether the prompt ends inside the reasoning."""
        start, end = self.reasoning_tags
        started = prompt.prefill.lstrip()
        return prompt.text.rstrip().endswith(start) or (started.startswith(start) and end not in started)

    def grammar(self, prompt: ChatPrompt, schema: Schema | None, tools: Sequence[Tool], tool_required: bool) -> str:
        """Build the output's grammar: optional reasoning, then tool calls or an answer that fits `schema`, if given."""
        rules, fmt, bodies, calls = GrammarBuilder(), self.tool_calls, [], ""
        if tools and fmt is LLAMA_3 and schema is not None and not tool_required:
            # A call and the answer are both bare JSON. As separate rules, the lexer would commit to the call.
            rules.json(schema)  # This refuses a schema that cannot be enforced.
            options = [moved(schema, "#/anyOf/0")]
            options += [bare_call_schema(tool, f"#/anyOf/{index}") for index, tool in enumerate(tools, 1)]
            return rules.text(
                f"{self._reasoning_grammar(rules, prompt)} {rules.json({'anyOf': options}, strict=False)}"
            )
        if tools and fmt:
            call = rules.rule(f"{either(fmt.grammar(rules, tool) for tool in tools)} {literal(fmt.end)}")
            between = '","' if fmt.is_list else f"{SPACE if fmt.end else ''} {literal(fmt.start)}"
            calls = f"{call} ({between} {call})*" if fmt.parallel_calls else call
            calls = f'{SPACE} "[" {calls} "]"' if fmt.is_list else calls
            bodies.append(f"{either(map(literal, fmt.starts)) if fmt.start else ''} {calls}")
        if not tool_required:
            # The lexer is greedy, so free text must not be able to match the opening reasoning tag.
            not_reasoning = f"{ANY_TEXT} & ~({self._reasoning_start} {ANY_TEXT})"
            text = rules.terminal(not_reasoning) if self.has_reasoning else ANY_TEXT
            answer = text if schema is None else rules.json(schema)
            if fmt is HARMONY:
                answer = f'"<|channel|>final" (" "? "<|constrain|>json")? "<|message|>" {answer}'
            elif schema is None and fmt and fmt.start:  # Calls may follow the text.
                bodies = [f"{rules.until(*fmt.starts, text=text)} {calls}"]
            elif schema is None:
                answer = rules.terminal(rf"{text} & /[^{{\s](?s:.*)/")
            bodies.append(answer)
        return rules.text(f"{self._reasoning_grammar(rules, prompt)} {either(bodies)}")

    @property
    def _reasoning_start(self) -> str:
        return f"{SPACE} {literal(self.reasoning_tags[0])}"

    def _reasoning_grammar(self, rules: GrammarBuilder, prompt: ChatPrompt) -> str:
        if self.tool_calls is HARMONY:
            return f'("<|channel|>analysis<|message|>" {rules.until("<|end|>")} "<|start|>assistant")?'
        end = self.reasoning_tags[1]
        if self.is_thinking(prompt):
            return f"{rules.until(end)} {SPACE}"
        if self.has_reasoning and not prompt.text.rstrip().endswith(end):
            return f"({rules.terminal(self._reasoning_start)} {rules.until(end)})? {SPACE}"
        return SPACE
