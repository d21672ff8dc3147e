"""A model's tokenizer, with special tokens parsed as llama.cpp parses them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from gguf import TokenType
from tokenizers import normalizers

from metal_decode.errors import ContextError, InputError, ModelError
from metal_decode.formats.checkpoint import Vocabulary
from metal_decode.tokenizer.bpe import BpeTokenizer
from metal_decode.tokenizer.gemma4 import Gemma4Tokenizer
from metal_decode.tokenizer.spm import SpmTokenizer

_MODELS: dict[str, type[SpmTokenizer | BpeTokenizer | Gemma4Tokenizer]] = {
    "llama": SpmTokenizer,
    "gpt2": BpeTokenizer,
    "gemma4": Gemma4Tokenizer,
}
_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
_TEXTLESS = (*_CONTROL, TokenType.UNUSED)
# Tokens like these delimit turns, but some GGUFs mark them as user-defined so that they show in the output.
_DELIMITER = re.compile("<[|\uff5c].+>|<.+[|\uff5c]>|<start_of_turn>")
_NORMALIZERS = {"NFC": normalizers.NFC, "NFD": normalizers.NFD, "NFKC": normalizers.NFKC, "NFKD": normalizers.NFKD}
_CHUNK_CHARACTERS = 1 << 16
_TO_LAST_SPACE = re.compile(r".*\w(?= \w)", re.DOTALL)  # No token spans the start of a lone space between words.


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        if vocabulary is None:
            remedy = "give ids with -T, or for a llama2.c checkpoint its own --tokenizer"
            raise ModelError(f"the model has no vocabulary; {remedy}")
        if vocabulary.model not in _MODELS:
            raise ModelError(
                f"the tokenizer {vocabulary.model[:40]} is not supported, only {', '.join(_MODELS)}; give ids with -T"
            )
        self.vocabulary = vocabulary
        self._model = _MODELS[vocabulary.model](vocabulary)
        self.adds_space = self._model.adds_space  # Whether encoding puts a space first, which decoding must remove.
        if (normalizer := vocabulary.normalizer or self._model.normalizer) not in ("none", *_NORMALIZERS):
            raise ModelError(f"the tokenizer's normalizer {normalizer[:40]} is not supported; give ids with -T")
        self._normalize = str if normalizer == "none" else _NORMALIZERS[normalizer]().normalize_str
        adds_bos = self._model.adds_bos if vocabulary.add_bos is None else vocabulary.add_bos
        self.prefix = [vocabulary.bos] if adds_bos and vocabulary.bos is not None else []
        self._suffix = [vocabulary.eos] if vocabulary.add_eos and vocabulary.eos is not None else []
        special = (*_CONTROL, TokenType.USER_DEFINED)
        self._specials = [t for t, kind in enumerate(vocabulary.types) if kind in special and vocabulary.tokens[t]]
        self._special_set = frozenset(self._specials)
        self._specials.sort(key=lambda token: -len(vocabulary.tokens[token].encode()))

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        """`add_bos` adds the BOS and EOS that the model asks for. `special` parses control tokens in the text."""
        tokens = self.encode_segments([text], special)
        return [*self.prefix, *tokens, *self._suffix] if add_bos else tokens

    def encode_segments(self, segments: Sequence[str], special: bool = True) -> list[int]:
        """Encode the joined segments, parsing special tokens only in those at even indices."""
        parts: list[str | int] = []
        present = self._specials_in("".join(segments), special)
        for index, segment in enumerate(segments):
            parts += [segment] if index % 2 else self._split_at(segment, present)
        tokens: list[int] = []
        for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
            if not is_text:
                tokens += map(int, group)
            elif text := "".join(map(str, group)):
                tokens += self._model.encode(self._normalize(text))
        return tokens

    def _specials_in(self, text: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid UTF-8 (at character {error.start}); save it as UTF-8") from None
        tokens, types = self.vocabulary.tokens, self.vocabulary.types
        parsed = (token for token in self._specials if special or types[token] not in _CONTROL)
        return [token for token in parsed if tokens[token] in text]

    def _split_at(self, text: str, specials: list[int]) -> list[str | int]:
        parts: list[str | int] = [text]
        for token in specials:
            if self.vocabulary.tokens[token] in text:
                parts = [piece for part in parts for piece in self._split(part, token)]
        return parts

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[int]:
        """Encode a stream of plain text, with BOS. It is cut between words, unless a long run has no spaces."""
        yield from self.prefix
        pending = ""
        for piece in pieces:
            pending += piece
            if len(pending) < _CHUNK_CHARACTERS // 4:
                continue
            if words := _TO_LAST_SPACE.match(pending):
                text, pending = words[0], pending[words.end() + (1 if self.adds_space else 0) :]
            elif len(pending) > 16 * _CHUNK_CHARACTERS:
                text, pending = pending, ""
            else:
                continue
            yield from self.encode(text, add_bos=False, special=False)
        yield from self.encode(pending, add_bos=False, special=False)

    def token_text(self, token: int) -> str:
        """A token's text for display. A control token is shown by its name."""
        names = self.vocabulary.tokens
        return self.piece(token).decode(errors="backslashreplace") or (names[token] if token < len(names) else "")

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        """The inverse of `encode`. Control tokens have text only if `special`."""
        data, at_start = bytearray(), True  # Encoding adds a space at the start, and after each special token.
        for token in tokens:
            piece = self.token_text(token).encode() if special and self.is_control(token) else self.piece(token)
            is_special = token in self._special_set
            data += piece.removeprefix(b" ") if at_start and self.adds_space and not is_special else piece
            at_start = is_special and (bool(piece) or not data)
        return data.decode(errors="replace")

    def is_control(self, token: int) -> bool:
        return token < len(self.vocabulary.types) and self.vocabulary.types[token] in _CONTROL

    def require_room(self, text: str, context_length: int) -> None:
        """Refuse a text far longer than the context. Encoding it whole would take about 100 bytes a character."""
        count = 0
        for at in range(0, len(text) if len(text) > _CHUNK_CHARACTERS else 0, _CHUNK_CHARACTERS):
            count += len(self.encode(text[at : at + _CHUNK_CHARACTERS], add_bos=False))
            if count > 2 * context_length + _CHUNK_CHARACTERS // 16:  # The margin covers tokens added by the cuts.
                estimate = count * len(text) // min(at + _CHUNK_CHARACTERS, len(text))
                raise ContextError.of(f"about {estimate} tokens", context_length)

    def control_texts(self) -> list[str]:
        """The text of each token that would forge a turn if it were parsed inside a message."""
        texts = ((token, self.vocabulary.tokens[token]) for token in self._specials)
        return [text for token, text in texts if self.is_control(token) or _DELIMITER.fullmatch(text)]

    def controls_in(self, text: str) -> dict[int, str]:
        """The control tokens whose text appears in `text`, longest first."""
        tokens, types = self.vocabulary.tokens, self.vocabulary.types
        return {token: tokens[token] for token in self._specials if types[token] in _CONTROL and tokens[token] in text}

    def _split(self, part: str | int, token: int) -> Iterator[str | int]:
        if isinstance(part, int):
            yield part
            return
        text = self.vocabulary.tokens[token]
        eats_spaces = self.vocabulary.specials_eat_spaces and text not in ("<unk>", "<s>", "<|endoftext|>")
        first, *others = part.split(text)
        yield first
        for other in others:
            yield token
            yield other.lstrip(" \t\n\r\f\v") if eats_spaces else other

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Control tokens and padding rows have none."""
        if token >= len(self.vocabulary.tokens) or self.vocabulary.types[token] in _TEXTLESS:
            return b""
        if self.vocabulary.types[token] == TokenType.USER_DEFINED:
            return self.vocabulary.tokens[token].encode()
        return self._model.piece(token)
