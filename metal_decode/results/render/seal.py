"""A last line by which a report shows that nobody has added to it."""

import hashlib


def _line(text: str) -> str:
    return f"<!-- metal-decode report {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]} -->\n"


def sealed(text: str) -> str:
    return text + _line(text)


def is_sealed(text: str) -> bool:
    return text == sealed(text[: -len(_line(""))])
