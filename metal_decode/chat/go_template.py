"""Translate the TEMPLATE of an Ollama Modelfile from Go's template language to Jinja."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

_STRING = r'"(?:[^"\\]|\\.)*+"'
_WORD = re.compile(rf"{_STRING}|[()]|[^\s()]+")
_OPENS_BLOCK = re.compile(r"(?:if|range|with|define|block)\b")
# Blocks for tools, thinking and infill are skipped: a plain chat never enters them.
_FEATURE = re.compile(r'\.(?:Tools|ToolCalls|Suffix|Think\w*|IsThinkSet)\b|"(?:tool|document|control)')
_NOT_A_REQUIREMENT = re.compile(r"^(?:else )?if \(?(?:or|not|ne) .*|\((?:or|not|ne) [^()]*\)")
_OPERATORS = {"and": "and", "or": "or", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = {("not", 1): "not {}", ("len", 1): "{} | length", ("slice", 2): "{}[{}:]", ("index", 2): "{}[{}]"}
# Ollama merges neighbouring messages of one role, and gives all system messages as .System too.
_COLLATE = """{% set v = namespace() %}{% set root = namespace(Messages=[], System='', Prompt='', Response='') %}
{%- for m in messages %}{% if root.Messages and root.Messages[-1].Role == m.role %}
{%- set content = root.Messages[-1].Content ~ '\\n\\n' ~ m.content %}
{%- set root.Messages = root.Messages[:-1] + [{'Role': m.role, 'Content': content}] %}
{%- else %}{% set root.Messages = root.Messages + [{'Role': m.role, 'Content': m.content}] %}{% endif %}{% endfor %}"""
_ALL_SYSTEM = "{% set root.System = messages | selectattr('role', '==', 'system') | join('\\n\\n', 'content') %}"
# A template that does not use .Messages runs once for each exchange.
_EACH_EXCHANGE = """{% for m in root.Messages %}
{%- if (m.Role == 'user' and root.Response) or (m.Role == 'system' and (root.Prompt or root.Response)) %}EXCHANGE
{%- set root.System = '' %}{% set root.Prompt = '' %}{% set root.Response = '' %}{% endif %}
{%- if m.Role == 'system' %}{% set root.System = m.Content %}
{%- elif m.Role == 'user' %}{% set root.Prompt = m.Content %}
{%- elif m.Role == 'assistant' %}{% set root.Response = m.Content %}{% endif %}{% endfor %}"""


def _actions(source: str) -> Iterator[tuple[str, str]]:
    """Yield each run of literal text with the action that follows it. The last action is empty."""
    before, *rest = source.split("{{")
    for part in rest:
        action, _, after = part.partition("}}")
        if re.match(r"-\s", action):
            before, action = before.rstrip(), action[1:]
        if re.fullmatch(r"\s-", action[-2:]):
            after, action = after.lstrip(), action[:-1]
        yield before, "" if action.strip().startswith("/*") else action.strip()
        before = after
    yield before, ""


def _plain_chat_actions(source: str) -> Iterator[tuple[str, str]]:
    """Yield what `_actions` does, but empty each branch that needs a `_FEATURE` and make its condition false."""
    skipped_depth = 0
    for text, action in _actions(source):
        if skipped_depth:
            skipped_depth += 1 if _OPENS_BLOCK.match(action) else -1 if action == "end" else 0
            if skipped_depth > 1 or (skipped_depth == 1 and not action.startswith("else")):
                continue
            text, skipped_depth = "", 0
        is_branch = _OPENS_BLOCK.match(action) or action.startswith("else if")
        if is_branch and _FEATURE.search(_NOT_A_REQUIREMENT.sub("", action)):
            action, skipped_depth = "else if false" if action.startswith("else") else "if false", 1
        yield text, action


def literal_texts(source: str, delimiters: Iterable[str]) -> list[str]:
    """List the phrases that the template itself adds to a plain chat, except these delimiters and the role names."""
    texts = []
    for text, action in _plain_chat_actions(source):
        texts += [text, *(string[1:-1] for string in re.findall(_STRING, action) if " " in string)]
    joined = re.sub(r"\\n|%[sv]", "\n", "\n".join(texts))
    for delimiter in delimiters:
        joined = joined.replace(delimiter, "\n")
    phrases = (line.strip() for line in joined.split("\n"))
    return [text for text in phrases if re.search(r"\w", text) and text not in ("system", "user", "assistant", "model")]


def _operand(words: deque[str], dot: str) -> str:
    if (word := words.popleft()) == "(":
        inner = _call(words, dot)
        words.popleft()
        return inner
    if re.fullmatch(rf"{_STRING}|-?\d+|true|false", word):
        return word
    if not (path := re.fullmatch(r"(\$\w*)?((?:\.\w+)*|\.)", word)):
        raise ValueError(word)
    return (dot if not path[1] else "root" if path[1] == "$" else f"v.go_{path[1][1:]}") + path[2].rstrip(".")


def _call(words: deque[str], dot: str) -> str:
    """Translate a function with its arguments, or a lone operand. `dot` is what Go's `.` refers to."""
    name = words.popleft() if words[0].isalpha() and words[0] not in ("true", "false") else None
    args = []
    while words and words[0] != ")":
        args.append(_operand(words, dot))
    if name is None and len(args) == 1:
        return args[0]
    if name == "eq":
        return f"({args[0]} in [{', '.join(args[1:])}])"
    if name in _OPERATORS:
        return f"({f' {_OPERATORS[name]} '.join(args)})"
    if name == "printf":
        return f"({args[0]} | format({', '.join(args[1:])}))"
    return f"({_FUNCTIONS[name or '', len(args)].format(*args)})"


def _statements(source: str) -> Iterator[tuple[str, str]]:
    """Yield each text and action in Jinja, with the tags that would close the blocks that are then open."""
    blocks: list[tuple[str, str]] = [("", "root")]  # Each open block's closing tag, and what `.` means in it.
    for text, action in _plain_chat_actions(source):
        dot = blocks[-1][1]
        parts = re.fullmatch(r"(?s)(if |else if |range )?(?:(?:\$(\w+), *)?\$(\w+) *:?= )?(.*)", action)
        assert parts
        keyword, index, variable, rest = parts.groups()
        if action == "end":
            tag = blocks.pop()[0]
        elif action in ("", "else", "continue", "break"):
            tag = action and f"{{% {action} %}}"
        elif keyword == "range ":
            item = f"item{len(blocks)}"
            tag = f"{{% for {item} in {_call(deque(_WORD.findall(rest)), dot)} %}}"
            names = {index: "loop.index0", variable: item}
            tag += "".join(f"{{% set v.go_{name} = {value} %}}" for name, value in names.items() if name)
            blocks.append(("{% endfor %}", item))
        else:
            value = _call(deque(_WORD.findall(rest)), dot)
            tag = f"{{% set v.go_{variable} = {value} %}}" if variable else f"{{{{ {value} }}}}"
            if keyword:
                tag = f"{{% {'if' if keyword == 'if ' else 'elif'} {value} %}}"
                blocks += [("{% endif %}", dot)] if keyword == "if " else []
        yield f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}{tag}", "".join(end for end, _ in reversed(blocks))


def to_jinja(source: str) -> str | None:
    """Translate the template for chats without tools. Return None if it uses Go syntax that we do not support."""
    with suppress(ValueError, LookupError, RecursionError):
        statements = list(_statements(source))
        body = "".join(jinja for jinja, _ in statements)
        if "root.Messages" in body:
            return _COLLATE + _ALL_SYSTEM + body
        # Ollama cuts the last exchange off after the response, and adds one to a template that has none.
        response = "{{ root.Response }}"
        cut = next((at for at, (jinja, _) in enumerate(statements) if jinja.endswith(response)), None)
        if cut is None:
            body = last = body + response
        else:
            last = "".join(jinja for jinja, _ in statements[: cut + 1]) + statements[cut][1]
        return _COLLATE + _EACH_EXCHANGE.replace("EXCHANGE", body) + last
    return None
