"""Chat templates. One is code from a stranger, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2.sandbox

from metal_decode.errors import InputError, ModelError, first_line
from metal_decode.text.tokenizer import Tokenizer

Message = Mapping[str, str]  # A "role" and its "content".

_TRAINING_MARKS = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")  # They mean nothing at inference.


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages ({first_line(str(message))}); change them")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which Hugging Face's templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(tokenizer: Tokenizer, messages: Sequence[Message]) -> str:
    """The conversation, up to where the assistant speaks next."""
    if not all(isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in messages):
        raise InputError('a chat message lacks its role or content; give a list of {"role": ..., "content": ...}')
    vocabulary = tokenizer.vocabulary
    if vocabulary.chat_template is None:
        raise ModelError("the model has no chat template; leave out --chat, and write the prompt in its format")
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    bos, eos = ("" if token is None else vocabulary.tokens[token] for token in (vocabulary.bos, vocabulary.eos))
    try:
        return sandbox.from_string(_TRAINING_MARKS.sub(r"{#\1 \2#}", vocabulary.chat_template)).render(
            messages=[dict(message) for message in messages],
            add_generation_prompt=True,
            bos_token=bos,
            eos_token=eos,
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
    except InputError:
        raise
    except Exception as error:  # A template can raise anything that Python can.
        raise ModelError(
            f"the model's chat template failed ({first_line(error)}); leave out --chat, and format the prompt yourself"
        ) from None


def encode(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """With one BOS, whether the template or the tokenizer adds it, or both."""
    tokens = tokenizer.encode(render(tokenizer, messages), add_bos=False)
    return tokens if tokens[:1] == tokenizer.prefix else tokenizer.prefix + tokens
