"""A saved chat: a JSON list of messages in OpenAI's form."""

import json
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from metal_decode.chat.messages import Message
from metal_decode.errors import InputError, first_line
from metal_decode.utils import files


def to_text(messages: Sequence[Message]) -> str:
    return json.dumps(messages, ensure_ascii=False, indent=1) + "\n"


def read(path: Path) -> list[Message]:
    """Also accept a request's body, which has the list under `messages`."""
    try:
        data = json.loads(files.read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({first_line(error)}); give a file that /save wrote") from None
    messages = data.get("messages") if isinstance(data, dict) else data
    if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise InputError(f"{path} holds no list of messages; give a file that /save wrote")
    return messages


def without_system(messages: Sequence[Message]) -> list[Message]:
    return list(dropwhile(lambda message: message["role"] == "system", messages))


def only_system(messages: Sequence[Message]) -> list[Message]:
    return list(messages[: len(messages) - len(without_system(messages))])
