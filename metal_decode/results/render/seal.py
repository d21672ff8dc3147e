"""A digest at the end of a report, which shows that nobody has edited it. Only such a report is ever replaced."""

import hashlib

COMMENT = "<!-- metal-decode report {} -->\n"
LAST_CELL = "md-{}\n"  # The prefix keeps a spreadsheet from reading the digest as a number.


def _ending(text: str, form: str) -> str:
    return form.format(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16])


def sealed(text: str, form: str = COMMENT) -> str:
    return text + _ending(text, form)


def is_sealed(text: str) -> bool:
    return any(text == sealed(text[: -len(_ending("", form))], form) for form in (COMMENT, LAST_CELL))
