"""Parse lists of integers as people type or paste them."""

import re

_MAX_IN_RANGES = 1000


def _words(text: str) -> list[str]:
    return re.split(r"[,;\s]+", text.strip().strip("[]()").strip().strip(","))


def parse_integers(text: str) -> list[int]:
    """Accept commas, semicolons, spaces and brackets. Raise a ValueError with the first non-integer word."""
    for word in (words := _words(text)):
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", word):
            raise ValueError(word)
    return list(map(int, words))


def parse_ranges(text: str) -> list[int]:
    """Like `parse_integers`, but with llama-bench's ranges too: first-last, first-last+step and first-last*factor."""
    values = []
    for word in _words(text):
        if not (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})(?:([+*])([0-9]{1,18}))?", word)):
            values += parse_integers(word)
            continue
        value, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
        if value > last:
            raise ValueError(word)
        while value <= last:
            values.append(value)
            value = value * step if match[3] == "*" else value + step
            if len(values) > _MAX_IN_RANGES:  # This also ends a range that does not advance.
                raise ValueError(word)
    return values
