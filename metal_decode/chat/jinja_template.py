"""A Jinja chat template, and the rewriting of messages that it would refuse or leave out."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from metal_decode.chat import messages as forms
from metal_decode.errors import InputError, ModelError, first_line
from metal_decode.utils import sandbox

Messages = list[dict[str, Any]]

_MARK, _LATER = secrets.token_hex(8), secrets.token_hex(8)  # No message holds them.


def _turn(role: str, content: str = "a", *called: str) -> dict[str, Any]:
    calls = [{"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}} for name in called]
    extra = {"tool_calls": calls} if calls else {"tool_call_id": "123456789", "name": "f"} if role == "tool" else {}
    return {"role": role, "content": content} | extra


_NO_TOOLS = {"tools": None, "add_generation_prompt": True}
_USER, _ANSWER, _RESULT = _turn("user"), _turn("assistant"), _turn("tool", _LATER)
# We render the template with these sample chats to see what it supports.
_SAMPLES = {
    "a question": [_turn("user", _MARK)],
    "a first system message": [_turn("system", _MARK), _USER],
    "a first developer message": [_turn("developer", _MARK), _USER],
    "only a system message": [_turn("system", _MARK)],
    "a later system message": [_USER, _ANSWER, _turn("system", _MARK), _USER],
    "a result": [_USER, _ANSWER, _turn("tool", _MARK)],
    "a second call": [_USER, _turn("assistant", "", "f", _MARK), _RESULT, _RESULT],
    "text with a call": [_USER, _turn("assistant", _MARK, "f"), _RESULT],
    "text, then a call": [_USER, _turn("assistant", _MARK), _turn("assistant", "", "f"), _RESULT, _ANSWER, _USER],
}


def _results_as_text(messages: Messages, lost: set[int]) -> Messages:
    if not any(messages[at]["role"] == "tool" for at in lost if at >= 0):
        return messages
    return forms.folded(list(map(forms.with_calls_as_text, messages)), "tool")


def _calls_with_no_content(messages: Messages, lost: set[int]) -> Messages:
    """Some templates show a call only if the message's content is null."""
    return [
        each | {"content": None} if ~at in lost and not each["content"] else each for at, each in enumerate(messages)
    ]


def _calls_as_text(messages: Messages, lost: set[int]) -> Messages:
    return [forms.with_calls_as_text(each) if ~at in lost else each for at, each in enumerate(messages)]


# Each takes the messages, and what `_left_out` found. They are tried in this order.
_REWRITES: tuple[Callable[[Messages, set[int]], Messages], ...] = (
    forms.text_before_calls,
    forms.text_into_results,
    lambda messages, _: forms.folded(messages, "system", first=1),
    lambda messages, _: forms.folded(messages, "system"),
    _results_as_text,
    _calls_with_no_content,
    _calls_as_text,
)


class JinjaTemplate:
    def __init__(self, source: str, defined: Mapping[str, object]) -> None:
        """`defined` holds the variables that every rendering gets, such as `bos_token`."""
        self.source, self._defined = source, defined
        self._shown: dict[str, bool] = {}

    def render(self, messages: Messages, variables: Mapping[str, object]) -> str:
        reply = self._render_alternating(messages, variables)
        if "text" in reply:
            return reply["text"]
        if "refused" in reply or self._shows("a question"):
            cause = first_line(reply.get("refused") or reply.get("failed") or "no reason is given")
            raise InputError(f"the chat template refuses these messages or tools ({cause}); change them")
        raise ModelError(f"the chat template failed ({first_line(reply['failed'])}); choose another with --template")

    def fitted(self, messages: Messages, variables: Mapping[str, object]) -> Messages:
        """The messages in a form of which the template shows every text. If there is no such form, they are refused."""
        messages = self._supported(messages)
        if "messages" not in self.source:  # The template is the whole prompt, made from its variables.
            return messages
        # What a template shows can depend on the whole chat, so samples are not enough.
        lost = self._left_out(messages, variables) or set()
        for rewrite in _REWRITES:
            if lost and (rewritten := rewrite(messages, lost)) != messages:
                still_lost = self._left_out(rewritten, variables)
                if still_lost is not None and len(still_lost) < len(lost):
                    messages, lost = rewritten, still_lost
        if lost:
            role = messages[min(max(at, ~at) for at in lost)]["role"]
            raise InputError(
                f"the chat template leaves out a message with the role {role[:40]}; "
                "remove that message, or choose another template with --template"
            )
        return messages

    def sample_prompts(self) -> str:
        """The prompts of a few plain chats, joined. They hold all the text that the template adds to such chats."""
        chats = [_USER], [_USER, _ANSWER, _USER], [_turn("system"), _USER]
        return "\n".join(self._ask(chat, _NO_TOOLS).get("text", "") for chat in chats)

    def _supported(self, messages: Messages) -> Messages:
        """Rewrite the roles and calls that the template does not support in the sample chats."""
        knows_developer = "developer" in self.source and self._shows("a first developer message")
        messages = [
            each | {"role": "system"} if each["role"] == "developer" and (index or not knows_developer) else each
            for index, each in enumerate(messages)
        ]
        roles, calling = [each["role"] for each in messages], [each for each in messages if "tool_calls" in each]
        if "tool_calls" not in self.source:
            messages = list(map(forms.with_calls_as_text, messages))
            if "tool" in roles and not self._shows("a result"):
                messages = forms.folded(messages, "tool")
        else:
            if any(len(each["tool_calls"]) > 1 for each in calling) and not self._shows("a second call"):
                messages = forms.one_call_each(messages)
            has_text = any(each["content"] for each in calling)
            if has_text and not self._shows("text with a call") and self._shows("text, then a call"):
                messages = forms.text_before_calls(messages, range(len(messages)))
        first_system = "a first system message" if "user" in roles else "only a system message"
        if "system" in roles and not self._shows(first_system):
            return forms.folded(messages, "system")
        if "system" in roles[1:] and not self._shows("a later system message"):
            return forms.folded(messages, "system", first=1)
        return messages

    def _left_out(self, messages: Messages, variables: Mapping[str, object]) -> set[int] | None:
        """The index of each message whose text the template omits, and `~index` of each whose calls it omits.

        None if the template rejects the chat.
        """
        marked, expected = [], set()
        for index, message in enumerate(messages):
            if (message["content"] or "").strip():
                message = message | {"content": f"{_MARK}{index}x"}
                expected.add(index)
            if calls := message.get("tool_calls"):
                mark = f"{_MARK}{~index}x"
                function = {"name": mark, "arguments": dict.fromkeys(calls[-1]["function"]["arguments"], mark)}
                message = message | {"tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
                expected.add(~index)
            marked.append(message)
        if (text := self._render_alternating(marked, variables).get("text")) is None:
            return None
        return expected - {int(index) for index in re.findall(rf"{_MARK}(-?\d+)x", text, re.IGNORECASE)}

    def _shows(self, sample: str) -> bool:
        """Whether the template renders the sample's marked text, and before any text that follows it."""
        if sample not in self._shown:
            reply = self._ask(_SAMPLES[sample], _NO_TOOLS)
            self._shown[sample] = _MARK in reply.get("text", "").partition(_LATER)[0]
        return self._shown[sample]

    def _render_alternating(self, messages: Messages, variables: Mapping[str, object]) -> dict[str, str]:
        reply = self._ask(messages, variables)
        if "refused" in reply and (merged := forms.alternating(messages)) != messages:
            return self._ask(merged, variables)
        return reply

    def _ask(self, messages: Messages, variables: Mapping[str, object]) -> dict[str, str]:
        given = {**self._defined, **variables, "messages": messages}
        return sandbox.ask(json.dumps({"source": self.source, "variables": given}))
