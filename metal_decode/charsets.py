"""Text from bytes, in whichever of UTF-8, -16 and -32 it was saved."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain

from metal_decode.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, which is a prefix of it.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SAMPLE_BYTES = 4096
# In UTF-16 these are the high bytes of most alphabets. Text in UTF-8 seldom has one.
_CONTROLS = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_EVERYDAY_CJK = ("gb2312", "big5", "shift_jis", "euc_kr")


def _sample(data: bytes, encoding: str) -> str | None:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data[:_SAMPLE_BYTES], len(data) <= _SAMPLE_BYTES)
    except UnicodeDecodeError:
        return None


def _likeness(text: str | None) -> float:
    """2 for text in an alphabet or emoji, 1 for everyday CJK, and less for what misread bytes look like."""

    def weight(character: str) -> int:
        if _CONTROLS.match(character) or unicodedata.category(character) in ("Cn", "Co"):
            return -2
        if not "\u2000" <= character <= "\uffff":
            return 2
        return any(character.encode(charset, "ignore") for charset in _EVERYDAY_CJK)

    return sum(map(weight, text)) / len(text) if text else 0.0


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    plain = _sample(data, "utf-8")
    if plain is not None and not _CONTROLS.search(plain):
        return "utf-8"
    for encoding in ("utf-32-le", "utf-32-be"):  # Almost nothing else is valid UTF-32.
        if _likeness(_sample(data, encoding)) > 0:
            return encoding
    likeness, encoding = max((_likeness(_sample(data, name)), name) for name in ("utf-16-be", "utf-16-le"))
    # By chance, a few bytes in another charset can look like CJK.
    enough = likeness >= 0.9 and (b"\0" in data or likeness > 1 or len(data) >= 10)
    return encoding if enough and (plain is None or likeness > 1 or b"\0" in data) else "utf-8"


def decode_pieces(pieces: Iterable[bytes], source: str) -> Iterator[str]:
    """With or without a byte order mark, and with any line ending. The first piece tells the encoding."""
    decoder, offset, last = None, 0, ""
    for data in chain(pieces, [b""]):
        decoder = decoder or io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(_encoding_of(data))(), True)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            at = offset + getattr(error, "start", 0)
            raise InputError(f"{source} is not UTF-8 or UTF-16 text (at byte {at}); save it as UTF-8") from None
        offset += len(data)
        if text:
            # Files that were joined keep their marks.
            yield (last + text).replace("\n\ufeff", "\n")[len(last) :]
            last = text[-1]


def decode_text(data: bytes, source: str) -> str:
    return "".join(decode_pieces([data] if data else [], source))
