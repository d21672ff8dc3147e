"""The sandbox subprocess, which renders chat templates and test-compiles grammars. It speaks JSON lines on stdio.

Jinja's sandbox keeps a template from escaping, but only killing a process stops one that loops or allocates.
llguidance can hang on a schema, and overflows the stack on a long chain of references.
"""

import json
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2.sandbox

_GENERATION_TAGS = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")  # These only matter in training.
_STACK_BYTES = 1 << 20  # Smaller than the stack of any thread that later compiles the grammar for real.


class _RefusedError(Exception):
    pass


def _refuse(message: object) -> NoReturn:
    raise _RefusedError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's tojson filter, which escapes HTML. Hugging Face's templates do not expect that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(4)
def _compiled(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda fmt: datetime.now().strftime(fmt)}
    return sandbox.from_string(_GENERATION_TAGS.sub(r"{#\1 \2#}", source))


def _render(source: str, variables: dict[str, Any], max_characters: int) -> dict[str, str]:
    pieces, size = [], 0
    try:
        for piece in _compiled(source).generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) > max_characters:
                return {"failed": f"it wrote more than the limit of {max_characters:,} characters"}
    except _RefusedError as error:
        return {"refused": str(error)[:1000]}
    except Exception as error:  # A template can raise anything that Python can.
        return {"failed": str(error)[:1000] or type(error).__name__}
    return {"text": "".join(pieces)}


def _try_grammar(grammar: str, limits: dict[str, Any]) -> dict[str, str]:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(**limits))
    matcher.compute_logit_bias()
    return {"refused": matcher.get_error()[:1000]} if matcher.is_error() else {"text": ""}


def _reply(request: dict[str, Any], max_characters: int) -> dict[str, str]:
    if "grammar" not in request:
        return _render(**request, max_characters=max_characters)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_try_grammar, request["grammar"], request["limits"]).result()


def _main() -> None:
    seconds, max_characters = map(int, sys.argv[1:])
    # The alarm ends the process even inside one long operation, and even if our parent is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for line in sys.stdin:
        signal.alarm(seconds)
        reply = _reply(json.loads(line), max_characters)
        signal.alarm(0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _main()
