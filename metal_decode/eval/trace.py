"""Token traces of greedy decoding (docs/verify.md gives the format), and token id lists typed by the user."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from metal_decode.errors import InputError
from metal_decode.utils.integers import parse_integers

_STEP = re.compile(r"\bstep\s*=\s*(\d{1,9})\b.{0,1000}?\btoken\s*=\s*(-?\d{1,18})\b")
_PROMPT = re.compile(r"^[ \t]*+prompt=([\d, ]++)$", re.MULTILINE)
_OUR_TRACE = re.compile(r"prompt=[\d,]++\nlogits=[-+\de.,]++\n(?:step=\d+ token=\d+\n)*+\n?")


@dataclass(frozen=True)
class Trace:
    prompt: list[int] | None
    first_step: int
    tokens: list[int]


def parse_ids(text: str) -> list[int]:
    try:
        return parse_integers(text)
    except ValueError as error:
        raise InputError(f"{str(error)[:20]!r} is not a token id; give whole numbers, as in 1,9038,2501") from None


def format_trace(prompt: Sequence[int], tokens: Sequence[int], first_logits: Sequence[float]) -> str:
    logits = ",".join(f"{logit:.6g}" for logit in first_logits)
    lines = [f"prompt={','.join(map(str, prompt))}", f"logits={logits}"]
    lines += [f"step={step} token={token}" for step, token in enumerate(tokens, len(prompt) - 1)]
    return "\n".join(lines) + "\n"


def is_trace(text: str) -> bool:
    """Return whether `text` is an output of `format_trace`, with nothing added."""
    return bool(_OUR_TRACE.fullmatch(text))


def parse_trace(text: str, source: str) -> Trace:
    steps = [(int(step), int(token)) for step, token in _STEP.findall(text)]
    if not steps:
        raise InputError(f"{source} has no `step=<position> token=<id>` line; give a trace such as --trace writes")
    for expected, (step, _) in enumerate(steps, steps[0][0]):
        if step != expected:
            raise InputError(f"{source} has step {step} where step {expected} should be; give one run's whole trace")
    prompt = _PROMPT.search(text)
    return Trace(parse_ids(prompt[1]) if prompt else None, steps[0][0], [token for _, token in steps])
