"""SentencePiece BPE, which GGUF calls `llama`: merges by score, a dummy prefix, and byte fallback."""

import re
from functools import partial

import sentencepiece
from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2

from metal_decode.errors import InputError, ModelError, first_line
from metal_decode.formats.checkpoint import Vocabulary

_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class SpmTokenizer:
    adds_bos = True
    normalizer = "none"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.piece = vocabulary, partial(piece, vocabulary)
        self.adds_space = vocabulary.add_space_prefix
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=_model(vocabulary))
        except RuntimeError as error:
            raise ModelError(f"the model's vocabulary is damaged ({first_line(error)}); give ids with -T") from None

    def encode(self, text: str) -> list[int]:
        """Encode a run of text between special tokens. As in llama.cpp, each run gets the dummy prefix."""
        tokens = self._processor.encode(" " + text if self.adds_space else text)
        if len(self._vocabulary.tokens) in tokens:
            raise InputError("the text has a character that this vocabulary cannot spell; remove it")
        return tokens


def piece(vocabulary: Vocabulary, token: int) -> bytes:
    text = vocabulary.tokens[token]
    if vocabulary.types[token] == TokenType.BYTE and (byte := _BYTE.fullmatch(text)):
        return bytes.fromhex(byte[1])
    return text.replace("▁", " ").encode()


def _model(vocabulary: Vocabulary) -> bytes:
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type = sentencepiece_model_pb2.TrainerSpec.BPE
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    ids = {text: token for token, text in enumerate(vocabulary.tokens)}  # As in llama.cpp, the last duplicate wins.
    byte_tokens = {ids[text] for byte in range(256) if (text := f"<0x{byte:02X}>") in ids}
    model.trainer_spec.byte_fallback = len(byte_tokens) == 256
    entries = zip(vocabulary.tokens, vocabulary.types, vocabulary.scores, strict=True)
    for token, (text, kind, score) in enumerate(entries):
        if token in byte_tokens and len(byte_tokens) == 256:
            model.pieces.add(piece=text, type=TokenType.BYTE)
        elif kind == TokenType.NORMAL and ids[text] == token and text and "\0" not in text:
            model.pieces.add(piece=text, score=score)
        else:  # Special tokens are split off before SentencePiece sees the text, so a placeholder keeps the id.
            model.pieces.add(piece=f"<reserved {token}>", type=TokenType.CONTROL)
    model.pieces.add(piece="<reserved unknown>", type=TokenType.UNKNOWN)  # SentencePiece requires exactly one.
    return model.SerializeToString()
