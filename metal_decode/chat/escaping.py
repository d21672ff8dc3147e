"""Keeps the control tokens that a message spells from being parsed, while those of the chat template still are.

Before the template runs, a mark is put after the first character of each such spelling. Afterwards the marks are taken
out, and each marked character is encoded as text. A message that spells no control token is not changed.
"""

import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

# Digits pass unchanged through a template's filters, such as tojson, upper and trim.
_MARK = f"9{secrets.randbelow(10**20):020}8"
_CUT_OUT = re.compile(r"""\b(?:replace|split)\(\s*(['"])(.+?)\1""")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


class Escaper:
    def __init__(self, control_texts: Sequence[str], template: str) -> None:
        self._controls = control_texts
        # A template can complete the start of a control token, by joining two strings or by cutting text out of one.
        self._starts = {text[:end] for text in control_texts if not text[0].isalnum() for end in range(1, len(text))}
        self._longest_start = max(map(len, self._starts), default=0)
        self._openers = {start[0] for start in self._starts}
        self._joints = re.compile("|".join([r"\Z", *(re.escape(text) for _, text in _CUT_OUT.findall(template))]))

    def escaped(self, data: Any, allowed: Collection[str] = ()) -> Any:
        """A copy of JSON data with every string escaped, keys too. Control tokens in `allowed` are left alone."""
        everything = "\n".join(_strings(data))
        if not any(opener in everything for opener in {text[0] for text in self._controls}):
            return data
        spelled = [re.escape(text) for text in self._controls if text in everything and text not in allowed]
        whole = re.compile(f"(?={'|'.join(spelled)})") if spelled else None

        def copy(value: Any) -> Any:
            if isinstance(value, dict):
                return {copy(key): copy(item) for key, item in value.items()}
            if isinstance(value, list):
                return [copy(item) for item in value]
            if not isinstance(value, str):
                return value
            found = {match.start() for match in whole.finditer(value)} if whole else set()
            cuts = [0, *sorted(at + 1 for at in found.union(self._unfinished(value))), len(value)]
            return _MARK.join(value[start:end] for start, end in pairwise(cuts))

        return copy(data)

    def _unfinished(self, text: str) -> Iterator[int]:
        """Where the start of a control token runs up to a place at which the template may join other text to it."""
        if any(opener in text for opener in self._openers):
            for joint in self._joints.finditer(text := text.rstrip()):
                window = range(max(joint.start() - self._longest_start, 0), joint.start())
                yield from (at for at in window if text[at : joint.start()] in self._starts)


def segments(rendered: str) -> list[str]:
    """The rendered prompt without its marks, as `Tokenizer.encode_segments` takes it."""
    *marked, rest = rendered.split(_MARK)
    return [*(piece for part in marked for piece in (part[:-1], part[-1:])), rest]
