"""The digest that ends each report and shows that it is unedited. Replacing an edited report needs --force."""

import hashlib

COMMENT = "<!-- metal-decode report {} -->\n"
LAST_CELL = "md-{}\n"  # The prefix keeps a spreadsheet from reading the digest as a number.


def _ending(text: str, template: str) -> str:
    return template.format(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16])


def sealed(text: str, template: str = COMMENT) -> str:
    return text + _ending(text, template)


def is_sealed(text: str) -> bool:
    return any(text == sealed(text[: -len(_ending("", template))], template) for template in (COMMENT, LAST_CELL))
