"""Which tokens a grammar allows next, from llguidance."""

import json
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from metal_decode.errors import InputError, ModelError, first_line
from metal_decode.grammar.builder import MAX_BRANCHES
from metal_decode.tokenizer import Tokenizer
from metal_decode.utils import sandbox

# llguidance's defaults end an answer in the middle once an object has about 500 optional properties.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 64 * MAX_BRANCHES,
    "step_max_items": 5_000_000,
    "step_lexer_fuel": 5_000_000,
}


def _unusable(reason: str) -> InputError:
    cause = first_line(reason).rpartition("JSON schema: ")[2].partition(". Enable")[0].rstrip(":")
    return InputError(f"the output cannot be held to this JSON schema ({cause}); simplify it")


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, words: LLTokenizer) -> None:
        self._matcher, self._words, self._fed = matcher, words, 0
        self._ends, self._size = frozenset(words.eos_tokens), words.vocab_size

    def copy(self) -> "GrammarMatcher":
        """For another answer. The copy shares the compiled grammar."""
        return GrammarMatcher(self._matcher.deep_copy(), self._words)

    def allowed_after(self, tokens: Sequence[int]) -> np.ndarray:
        """A flag for each token of the vocabulary. `tokens` is the whole answer so far."""
        if not self._ends.isdisjoint(tokens[self._fed :]):  # A step that was queued ahead, and will be dropped.
            return np.ones(self._size, bool)
        if len(tokens) <= self._fed:  # It has been asked about a step that was then taken back.
            self._matcher.reset()
            self._fed = 0
        self._matcher.consume_tokens(list(tokens[self._fed :]))
        self._fed = len(tokens)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())
        return allowed


class _Pieces:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], ends: Set[int]) -> None:
        self.eos_token_id = min(ends)
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece or token in ends]
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate(pieces)]

    def __call__(self, text: bytes) -> list[int]:
        return []  # Our grammars force no tokens, so nothing is ever encoded.


class GrammarVocab:
    """The vocabulary, with the text that each token gives a reader."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Set[int], shown: Mapping[int, str]) -> None:
        if not ends:
            raise ModelError("the model has no end token, so it cannot be held to a JSON schema; leave that out")
        pieces = [shown[token].encode() if token in shown else tokenizer.piece(token) for token in range(size)]
        self._words = LLTokenizer(TokenizerWrapper(_Pieces(pieces, ends)), eos_token=sorted(ends))

    def matcher(self, grammar: str) -> GrammarMatcher:
        reply = sandbox.ask(json.dumps({"grammar": grammar, "limits": _LIMITS}))
        if problem := reply.get("refused") or reply.get("failed"):
            raise _unusable(problem)
        return GrammarMatcher(
            LLMatcher(self._words, grammar, log_level=0, limits=LLParserLimits(**_LIMITS)), self._words
        )
