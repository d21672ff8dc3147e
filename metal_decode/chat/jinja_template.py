"""Render a Jinja chat template, and rewrite the messages that it would refuse or omit."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from metal_decode.chat import messages as rewrites
from metal_decode.chat.messages import Messages
from metal_decode.errors import InputError, ModelError, first_line
from metal_decode.utils import sandbox

_PROBE, _RESULT_PROBE = secrets.token_hex(8), secrets.token_hex(8)  # Random, so that no real message contains them.


def _turn(role: str, content: str = "a", *called: str) -> dict[str, Any]:
    calls = [{"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}} for name in called]
    extra = {"tool_calls": calls} if calls else {"tool_call_id": "123456789", "name": "f"} if role == "tool" else {}
    return {"role": role, "content": content} | extra


_NO_TOOLS = {"tools": None, "add_generation_prompt": True}
_USER, _ANSWER, _RESULT = _turn("user"), _turn("assistant"), _turn("tool", _RESULT_PROBE)
# We render the template with these sample chats to see what it supports.
_SAMPLES = {
    "a question": [_turn("user", _PROBE)],
    "a first system message": [_turn("system", _PROBE), _USER],
    "a first developer message": [_turn("developer", _PROBE), _USER],
    "only a system message": [_turn("system", _PROBE)],
    "a later system message": [_turn("user", _PROBE), _ANSWER, _turn("system", _RESULT_PROBE), _USER],
    "a result": [_USER, _ANSWER, _turn("tool", _PROBE)],
    "a second call": [_USER, _turn("assistant", "", "f", _PROBE), _RESULT, _RESULT],
    "text with a call": [_USER, _turn("assistant", _PROBE, "f"), _RESULT],
    "text, then a call": [_USER, _turn("assistant", _PROBE), _turn("assistant", "", "f"), _RESULT, _ANSWER, _USER],
}


def _results_as_text(messages: Messages, lost: set[int]) -> Messages:
    if not any(messages[at]["role"] == "tool" for at in lost if at >= 0):
        return messages
    return rewrites.merge_into_user(list(map(rewrites.with_calls_as_text, messages)), "tool")


def _calls_with_no_content(messages: Messages, lost: set[int]) -> Messages:
    """Some templates show a call only if the message's content is null."""
    return [m | {"content": None} if ~at in lost and not m["content"] else m for at, m in enumerate(messages)]


def _calls_as_text(messages: Messages, lost: set[int]) -> Messages:
    return [rewrites.with_calls_as_text(m) if ~at in lost else m for at, m in enumerate(messages)]


# Each rewrite takes the messages and the result of `_omitted`. They are tried in this order.
_REWRITES: tuple[Callable[[Messages, set[int]], Messages], ...] = (
    rewrites.text_before_calls,
    rewrites.text_into_results,
    lambda messages, _: rewrites.merge_into_user(messages, "system", first=1),
    lambda messages, _: rewrites.merge_into_user(messages, "system"),
    _results_as_text,
    _calls_with_no_content,
    _calls_as_text,
)


class JinjaTemplate:
    def __init__(self, source: str, defined: Mapping[str, object]) -> None:
        """`defined` holds the variables that every rendering gets, such as `bos_token`."""
        self.source, self._defined = source, defined
        self._support_cache: dict[str, bool] = {}

    def render(self, messages: Messages, variables: Mapping[str, object]) -> str:
        reply = self._render_alternating(messages, variables)
        if "text" in reply:
            return reply["text"]
        if "refused" in reply or self._supports("a question"):
            cause = first_line(reply.get("refused") or reply.get("failed") or "no reason is given")
            raise InputError(f"the chat template refuses these messages or tools ({cause}); change them")
        raise ModelError(f"the chat template failed ({first_line(reply['failed'])}); choose another with --template")

    def fitted(self, messages: Messages, variables: Mapping[str, object]) -> Messages:
        """Rewrite the messages until the template renders all their text and tool calls, or else refuse them."""
        messages = self._rewrite_unsupported(messages)
        if "messages" not in self.source:  # The template is the whole prompt, made from its variables.
            return messages
        # What a template omits can depend on the whole chat, so the sample chats are not enough.
        lost = self._omitted(messages, variables) or set()
        for rewrite in _REWRITES:
            if lost and (rewritten := rewrite(messages, lost)) != messages:
                still_lost = self._omitted(rewritten, variables)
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
        """Render a few plain chats into one string, which holds all the text that the template adds to such chats."""
        chats = [_USER], [_USER, _ANSWER, _USER], [_turn("system"), _USER]
        return "\n".join(self._render_in_sandbox(chat, _NO_TOOLS).get("text", "") for chat in chats)

    def _rewrite_unsupported(self, messages: Messages) -> Messages:
        """Rewrite the roles and calls that the template does not support in the sample chats."""
        knows_developer = "developer" in self.source and self._supports("a first developer message")
        messages = [
            m | {"role": "system"} if m["role"] == "developer" and (index or not knows_developer) else m
            for index, m in enumerate(messages)
        ]
        roles = [m["role"] for m in messages]
        calling = [m for m in messages if "tool_calls" in m]
        if "tool_calls" not in self.source:
            messages = list(map(rewrites.with_calls_as_text, messages))
            if "tool" in roles and not self._supports("a result"):
                messages = rewrites.merge_into_user(messages, "tool")
        else:
            if any(len(m["tool_calls"]) > 1 for m in calling) and not self._supports("a second call"):
                messages = rewrites.one_call_each(messages)
            has_text = any(m["content"] for m in calling)
            if has_text and not self._supports("text with a call") and self._supports("text, then a call"):
                messages = rewrites.text_before_calls(messages, range(len(messages)))
        first_system = "a first system message" if "user" in roles else "only a system message"
        if "system" in roles and not self._supports(first_system):
            return rewrites.merge_into_user(messages, "system")
        if "system" in roles[1:] and not self._supports("a later system message"):
            return rewrites.merge_into_user(messages, "system", first=1)
        return messages

    def _omitted(self, messages: Messages, variables: Mapping[str, object]) -> set[int] | None:
        """Find what the template omits: `index` for a message's text, and `~index` for its tool calls.

        Return None if the template refuses the chat.
        """
        probed, expected = [], set()
        for index, message in enumerate(messages):
            if (message["content"] or "").strip():
                message = message | {"content": f"{_PROBE}{index}x"}
                expected.add(index)
            if calls := message.get("tool_calls"):
                probe = f"{_PROBE}{~index}x"
                function = {"name": probe, "arguments": dict.fromkeys(calls[-1]["function"]["arguments"], probe)}
                message = message | {"tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
                expected.add(~index)
            probed.append(message)
        if (text := self._render_alternating(probed, variables).get("text")) is None:
            return None
        return expected - {int(index) for index in re.findall(rf"{_PROBE}(-?\d+)x", text, re.IGNORECASE)}

    def _supports(self, sample: str) -> bool:
        """Whether the template renders the sample chat's probe text, and does so before any second probe."""
        if sample not in self._support_cache:
            reply = self._render_in_sandbox(_SAMPLES[sample], _NO_TOOLS)
            before, found, _ = reply.get("text", "").partition(_RESULT_PROBE)
            # A later system message must stay in its place. Moved to the top, it would change the cached prefix.
            self._support_cache[sample] = _PROBE in before and bool(found or sample != "a later system message")
        return self._support_cache[sample]

    def _render_alternating(self, messages: Messages, variables: Mapping[str, object]) -> dict[str, str]:
        reply = self._render_in_sandbox(messages, variables)
        for rewrite in (rewrites.alternating, rewrites.answered_results):
            if "refused" in reply and (rewritten := rewrite(messages)) != messages:
                messages, reply = rewritten, self._render_in_sandbox(rewritten, variables)
        return reply

    def _render_in_sandbox(self, messages: Messages, variables: Mapping[str, object]) -> dict[str, str]:
        variables = {**self._defined, **variables, "messages": messages}
        return sandbox.ask(json.dumps({"source": self.source, "variables": variables}))
