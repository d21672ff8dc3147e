"""Parse lists of integers as people type or paste them."""

import re


def parse_integers(text: str) -> list[int]:
    """Accept commas, semicolons, spaces and brackets. Raise a ValueError with the first non-integer word."""
    words = re.split(r"[,;\s]+", text.strip().strip("[]()").strip().strip(","))
    for word in words:
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", word):
            raise ValueError(word)
    return list(map(int, words))
