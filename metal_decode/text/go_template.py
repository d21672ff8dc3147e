"""The TEMPLATE of an Ollama Modelfile, which is in Go's template language."""

import json
import re
from collections.abc import Iterator

_FIELD = re.compile(r"(if |else if )?\.(System|Prompt|Response)")
_OPENS_BLOCK = re.compile(r"(?:if|range|with|define|block)\b")
# The text in such a block is for a feature that the GGUF's template words in its own way.
_FEATURE = re.compile(r"\.(?:Tools|ToolCalls|Suffix|Think\w*|IsThinkSet)\b|\"(?:tool|document|control)")
_ROLES = {"system", "user", "assistant", "model"}
_START_TURN = "{% set turn = namespace(System='', Prompt='', Response='') %}"
_CLEAR_TURN = "{% set turn.System = '' %}{% set turn.Prompt = '' %}{% set turn.Response = '' %}"


def _pieces(source: str) -> Iterator[tuple[str, str]]:
    """Each run of literal text, with the action that follows it. The last action is empty."""
    before, *rest = source.split("{{")
    for part in rest:
        action, _, after = part.partition("}}")
        if re.match(r"-\s", action):
            before, action = before.rstrip(), action[1:]
        if re.fullmatch(r"\s-", action[-2:]):
            after, action = after.lstrip(), action[:-1]
        yield before, "" if action.strip().startswith("/*") else " ".join(action.split())
        before = after
    yield before, ""


def text_missing_from(source: str, known: str) -> str | None:
    """The first literal text of a plain chat that has a word which `known` lacks."""
    known_words = _ROLES.union(re.findall(r"\w+", re.sub(r"\\[nrt]", " ", known).lower()))
    is_feature: list[bool] = []  # One flag for each open block.
    features = 0
    for text, action in _pieces(source):
        if not features and not known_words.issuperset(re.findall(r"\w+", text.lower())):
            return text.strip()
        if is_feature and action.startswith(("end", "else")):
            features -= is_feature.pop()
        if _OPENS_BLOCK.match(action) or action.startswith("else"):
            is_feature.append(bool(_FEATURE.search(action)))
            features += is_feature[-1]
    return None


def to_jinja(source: str) -> str | None:
    """Translate a template that uses only .System, .Prompt, .Response and `if`. None for any other.

    Ollama runs such a template once for each exchange, and cuts the last one off where the response would be.
    """
    exchange, last_exchange, depth = list[str](), None, 0
    for text, action in _pieces(source):
        exchange.append(f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}")
        if field := _FIELD.fullmatch(action):
            keyword = {"if ": "if", "else if ": "elif"}.get(field[1])
            exchange.append(f"{{% {keyword} turn.{field[2]} %}}" if keyword else f"{{{{ turn.{field[2]} }}}}")
            depth += keyword == "if"
            if action == ".Response" and last_exchange is None:
                last_exchange = "".join(exchange) + "{% endif %}" * depth
        elif action in ("else", "end") and depth:
            exchange.append("{% else %}" if action == "else" else "{% endif %}")
            depth -= action == "end"
        elif action:
            return None
    if last_exchange is None:
        exchange.append("{{ turn.Response }}")
    gather = "".join(
        f"{{% if m.role == '{role}' %}}{{% set turn.{name} = [turn.{name}, m.content] | select | join('\\n\\n') %}}"
        "{% endif %}"
        for role, name in (("system", "System"), ("user", "Prompt"), ("assistant", "Response"))
    )
    is_new = "(m.role == 'user' and turn.Response) or (m.role == 'system' and (turn.Prompt or turn.Response))"
    return (
        f"{_START_TURN}{{% for m in messages %}}{{% if {is_new} %}}{''.join(exchange)}{_CLEAR_TURN}{{% endif %}}"
        f"{gather}{{% endfor %}}{last_exchange or ''.join(exchange)}"
    )
