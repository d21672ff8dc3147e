"""Prevent control-token injection: only the template's control tokens are parsed, never those in a message's text.

Before the template runs, we put a sentinel after the first character of each control token in a message. Afterwards we
remove the sentinels, and encode the character before each as plain text. All other text is unchanged.
"""

import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

# Digits pass unchanged through a template's filters, such as tojson, upper and trim.
_SENTINEL = f"9{secrets.randbelow(10**20):020}8"
_REPLACE_OR_SPLIT = re.compile(r"""\b(?:replace|split)\(\s*(['"])(.+?)\1""")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


class Escaper:
    def __init__(self, control_texts: Sequence[str], template: str) -> None:
        self._controls = control_texts
        # A template can complete a prefix of a control token, by joining two strings or by cutting text out of one.
        self._prefixes = {text[:end] for text in control_texts if not text[0].isalnum() for end in range(1, len(text))}
        self._longest_prefix = max(map(len, self._prefixes), default=0)
        self._first_chars = {prefix[0] for prefix in self._prefixes}
        cut_out = (re.escape(text) for _, text in _REPLACE_OR_SPLIT.findall(template))
        self._seams = re.compile("|".join([r"\Z", *cut_out]))

    def escaped(self, data: Any, allowed: Collection[str] = ()) -> Any:
        """Copy JSON data with every string and key escaped. Control tokens in `allowed` are left alone."""
        all_text = "\n".join(_strings(data))
        if not any(char in all_text for char in {text[0] for text in self._controls}):
            return data
        present = [re.escape(text) for text in self._controls if text in all_text and text not in allowed]
        pattern = re.compile(f"(?={'|'.join(present)})") if present else None

        def copy(value: Any) -> Any:
            if isinstance(value, dict):
                return {copy(key): copy(item) for key, item in value.items()}
            if isinstance(value, list):
                return [copy(item) for item in value]
            if not isinstance(value, str):
                return value
            starts = {match.start() for match in pattern.finditer(value)} if pattern else set()
            cuts = [0, *sorted(at + 1 for at in starts.union(self._partial_controls(value))), len(value)]
            return _SENTINEL.join(value[start:end] for start, end in pairwise(cuts))

        return copy(data)

    def _partial_controls(self, text: str) -> Iterator[int]:
        """Find each prefix of a control token that ends where the template may append other text to it."""
        if any(char in text for char in self._first_chars):
            for seam in self._seams.finditer(text := text.rstrip()):
                window = range(max(seam.start() - self._longest_prefix, 0), seam.start())
                yield from (at for at in window if text[at : seam.start()] in self._prefixes)


def segments(rendered: str) -> list[str]:
    """Remove the sentinels from a rendered prompt, and split it for `Tokenizer.encode_segments`."""
    *marked, rest = rendered.split(_SENTINEL)
    return [*(piece for part in marked for piece in (part[:-1], part[-1:])), rest]
