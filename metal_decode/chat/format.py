"""How a model marks its thoughts and its calls, told from its template and its vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

from metal_decode.chat.template import ChatPrompt, ChatTemplate
from metal_decode.chat.tool_parsers import FORMATS, HARMONY, ToolCallFormat
from metal_decode.chat.tools import Tool
from metal_decode.grammar.builder import ANY_TEXT, SPACE, GrammarBuilder, Schema, either, literal
from metal_decode.tokenizer import Tokenizer

_THOUGHTS = (("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"), ("<think>", "</think>"))


@dataclass(frozen=True)
class ChatFormat:
    reasoning_tags: tuple[str, str]
    has_reasoning: bool  # Whether anything says that it uses those marks.
    tool_calls: ToolCallFormat | None
    preserved_tokens: tuple[tuple[int, str], ...]  # The control tokens among its marks.

    @classmethod
    def of(cls, template: ChatTemplate, tokenizer: Tokenizer) -> "ChatFormat":
        source, words = template.tool_source, set(tokenizer.vocabulary.tokens)
        thoughts = next((pair for pair in _THOUGHTS if pair[1] in source or pair[1] in words), None)
        calls = next((each for each in FORMATS if all(sign in source for sign in each.template_markers)), None)
        if "<arg_key>" in source:  # GLM's has the same outer marks as Hermes's.
            calls = None
        marks = [*(thoughts or ()), *((calls.start, calls.end, *calls.special_tokens) if calls else ())]
        shown = tuple(tokenizer.controls_in(" ".join(marks)).items())
        return cls(thoughts or _THOUGHTS[-1], thoughts is not None, calls, shown)

    def is_thinking(self, prompt: ChatPrompt) -> bool:
        """Whether the prompt leaves the thoughts open."""
        start, end = self.reasoning_tags
        started = prompt.started.lstrip()
        return prompt.text.rstrip().endswith(start) or (started.startswith(start) and end not in started)

    def grammar(self, prompt: ChatPrompt, schema: Schema | None, tools: Sequence[Tool], tool_required: bool) -> str:
        """Any thoughts, then calls of these tools or an answer, which fits the schema if there is one."""
        rules, form, bodies, calls = GrammarBuilder(), self.tool_calls, [], ""
        if tools and form:
            call = rules.rule(f"{either(form.grammar(rules, tool) for tool in tools)} {literal(form.end)}")
            between = f"{SPACE * bool(form.end)} {literal(form.start)}"
            calls = f"{call} ({between} {call})*" if form.parallel_calls else call
            bodies.append(f"{literal(form.start)} {calls}")
        if not tool_required:
            # The lexer is greedy, so free text must not be able to swallow the opening of the thoughts.
            text = rules.terminal(f"{ANY_TEXT} & ~({self._opening} {ANY_TEXT})") if self.has_reasoning else ANY_TEXT
            answer = text if schema is None else rules.json(schema)
            if form is HARMONY:
                answer = f'"<|channel|>final" (" "? "<|constrain|>json")? "<|message|>" {answer}'
            elif schema is None and form and form.start:  # Calls may follow the text.
                bodies = [f"{rules.until(form.start, text)} {calls}"]
            elif schema is None:
                answer = rules.terminal(rf"{text} & /[^{{\s](?s:.*)/")
            bodies.append(answer)
        return rules.text(f"{self._thoughts(rules, prompt)} {either(bodies)}")

    @property
    def _opening(self) -> str:
        return f"{SPACE} {literal(self.reasoning_tags[0])}"

    def _thoughts(self, rules: GrammarBuilder, prompt: ChatPrompt) -> str:
        if self.tool_calls is HARMONY:
            return f'("<|channel|>analysis<|message|>" {rules.until("<|end|>")} "<|start|>assistant")?'
        end = self.reasoning_tags[1]
        if self.is_thinking(prompt):
            return f"{rules.until(end)} {SPACE}"
        if self.has_reasoning and not prompt.text.rstrip().endswith(end):
            return f"({rules.terminal(self._opening)} {rules.until(end)})? {SPACE}"
        return SPACE
