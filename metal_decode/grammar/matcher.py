"""Constrained decoding: the mask of the tokens that a grammar allows next, computed by llguidance."""

import json
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from metal_decode.errors import InputError, ModelError, first_line
from metal_decode.grammar.builder import MAX_BRANCHES
from metal_decode.tokenizer import Tokenizer
from metal_decode.utils import sandbox

# llguidance's default limits cut the output short once an object has about 500 optional properties.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 64 * MAX_BRANCHES,
    "step_max_items": 5_000_000,
    "step_lexer_fuel": 5_000_000,
}


def _schema_error(reason: str) -> InputError:
    cause = first_line(reason).rpartition("JSON schema: ")[2].partition(". Enable")[0].rstrip(":")
    return InputError(f"the output cannot be constrained to this JSON schema ({cause}); simplify it")


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, vocab: LLTokenizer) -> None:
        self._matcher, self._vocab, self._consumed = matcher, vocab, 0
        self._ends, self._size = frozenset(vocab.eos_tokens), vocab.vocab_size

    def copy(self) -> "GrammarMatcher":
        """Return a matcher for another sequence, which shares the compiled grammar."""
        return GrammarMatcher(self._matcher.deep_copy(), self._vocab)

    def allowed_after(self, tokens: Sequence[int]) -> np.ndarray:
        """Return a boolean mask over the vocabulary. `tokens` is the whole output so far."""
        if not self._ends.isdisjoint(tokens[self._consumed :]):  # A pipelined step past the end is discarded.
            return np.ones(self._size, bool)
        if len(tokens) <= self._consumed:  # The sequence was rewound, so replay it.
            self._matcher.reset()
            self._consumed = 0
        self._matcher.consume_tokens(list(tokens[self._consumed :]))
        self._consumed = len(tokens)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if self._matcher.is_error():
            raise _schema_error(self._matcher.get_error())
        return allowed


class _TokenizerAdapter:
    """The tokenizer interface that llguidance's `TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], ends: Set[int]) -> None:
        self.eos_token_id = min(ends)
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece or token in ends]
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate(pieces)]

    def __call__(self, text: bytes) -> list[int]:
        return []  # Our grammars force no tokens, so nothing is ever encoded.


class GrammarVocab:
    """The vocabulary for llguidance, with each token's text as the output parser sees it."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Set[int], preserved: Mapping[int, str]) -> None:
        if not ends:
            raise ModelError("the model has no end token, so its output cannot follow a JSON schema; leave that out")
        pieces = [preserved[token].encode() if token in preserved else tokenizer.piece(token) for token in range(size)]
        self._vocab = LLTokenizer(TokenizerWrapper(_TokenizerAdapter(pieces, ends)), eos_token=sorted(ends))

    def matcher(self, grammar: str) -> GrammarMatcher:
        reply = sandbox.ask(json.dumps({"grammar": grammar, "limits": _LIMITS}))
        if problem := reply.get("refused") or reply.get("failed"):
            raise _schema_error(problem)
        matcher = LLMatcher(self._vocab, grammar, log_level=0, limits=LLParserLimits(**_LIMITS))
        return GrammarMatcher(matcher, self._vocab)
