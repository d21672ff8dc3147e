"""Gemma 4's tokenizer: BPE over whole lines, with SentencePiece's encoding of spaces and bytes."""

import re
from functools import partial

from metal_decode.formats.checkpoint import Vocabulary
from metal_decode.tokenizer import spm
from metal_decode.tokenizer.bpe import bpe


class Gemma4Tokenizer:
    adds_bos = True
    adds_space = False
    normalizer = "none"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.piece = partial(spm.piece, vocabulary)
        self._tokenizer = bpe(vocabulary, byte_fallback=True)

    def encode(self, text: str) -> list[int]:
        tokens = []
        for run in re.findall(r"[^\n]+|\n+", text.replace(" ", "▁")):
            newlines_token = self._tokenizer.token_to_id(run) if run[0] == "\n" else None
            tokens += self._tokenizer.encode(run).ids if newlines_token is None else [newlines_token]
        return tokens
