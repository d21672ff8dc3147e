"""Generating text for one request: its settings, its state, and the loop from prompt to text."""

import time
from collections import deque
from collections.abc import Generator, Hashable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

import mlx.core as mx
import numpy as np

from metal_decode.kernels.mlx_threads import claim_mlx
from metal_decode.model import Model
from metal_decode.model.sequence import TokenSequence
from metal_decode.runtime import decode_loop
from metal_decode.runtime.logprobs import TokenLogprob, token_logprob
from metal_decode.runtime.prefix_cache import PrefixCache
from metal_decode.runtime.sampling import Allowed, Sampler, Sampling, make_sampler, seeded
from metal_decode.runtime.speculative import speculative_steps
from metal_decode.runtime.speculative.speculator import DraftStats, SpeculativeConfig, Speculator
from metal_decode.tokenizer.detokenizer import Detokenizer
from metal_decode.utils import progress

Stop = Literal["eos", "length", "context", "stop"]
Pieces = Generator[str, None, None]

_LONG_PROMPT = 64  # A prefill of more tokens than this shows a progress bar.


@dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    sampling: Sampling
    max_tokens: int
    limit_reason: Stop  # The stop reason to report at `max_tokens`.
    end_tokens: Set[int]
    logit_bias: Mapping[int, float]
    allowed: Allowed | None
    top_logprobs: int | None  # Alternatives to record for each token. None records no log-probabilities.
    detokenizer: Detokenizer | None  # None where there is no tokenizer.


@dataclass
class RequestState:
    """A request's progress. It holds no MLX arrays, so any thread may create or read it."""

    prompt_tokens: list[int]
    config: DecodeConfig
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    stop: Stop | None = None
    sampled: list[int] = field(default_factory=list)  # `tokens`, plus the end token if one was sampled.
    logprobs: list[TokenLogprob] = field(default_factory=list)  # One for each of `sampled`.
    first_logits: np.ndarray | None = None
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    prefill_s: float = 0.0
    decode_s: float = 0.0
    draft_stats: DraftStats = field(default_factory=DraftStats)

    @property
    def has_text(self) -> bool:
        return self.config.detokenizer is not None

    @property
    def passes(self) -> int:
        """The number of forward passes after the prefill, which gives the first token."""
        return max(len(self.sampled) - 1 - self.draft_stats.accepted, 0)


def timings(states: Sequence[RequestState], predicted_n: int) -> dict[str, float]:
    """Return llama-server's `timings`, summed over these requests, which have produced `predicted_n` tokens so far."""
    cache_n = sum(state.cached_tokens for state in states)
    phases = {
        "prompt": (sum(len(state.prompt_tokens) for state in states) - cache_n, sum(s.prefill_s for s in states)),
        "predicted": (predicted_n, sum(state.decode_s for state in states)),
    }
    result: dict[str, float] = {"cache_n": cache_n}
    for name, (count, seconds) in phases.items():
        result |= {f"{name}_n": count, f"{name}_ms": 1e3 * seconds}
        result[f"{name}_per_token_ms"] = 1e3 * seconds / count if count else 0.0
        result[f"{name}_per_second"] = count / seconds if seconds else 0.0
    if drafted := sum(state.draft_stats.drafted for state in states):
        result |= {"draft_n": drafted, "draft_n_accepted": sum(state.draft_stats.accepted for state in states)}
    return result


class OutputProcessor:
    """Owns a request's sampler, and records each accepted token and its text in the `RequestState`."""

    def __init__(self, state: RequestState) -> None:
        """Create it just before the prefill, because this starts the prefill's clock."""
        state.config = replace(state.config, sampling=seeded(state.config.sampling))
        self._state = state
        self.resume()
        self._start_s = time.perf_counter()

    def resume(self) -> None:
        """Rebuild the sampler from the recorded tokens, discarding any token that a pipelined step sampled ahead."""
        state, config, pending_logits = self._state, self._state.config, deque[mx.array]()
        sampler = make_sampler(config.sampling, state.prompt_tokens, state.sampled, config.logit_bias, config.allowed)

        def recording_sampler(logits: mx.array) -> mx.array:
            pending_logits.append(logits)
            return sampler(logits)

        self._logits = pending_logits
        self.sampler: Sampler = sampler if config.top_logprobs is None else recording_sampler

    def end_prompt(self) -> None:
        self._state.prefill_s = time.perf_counter() - self._start_s
        if not self._state.config.max_tokens:
            self._state.stop = self._state.config.limit_reason

    def write(self, token: int) -> str:
        """Record a token, and return the text that it completes, which may be empty."""
        state, config, text = self._state, self._state.config, ""
        state.decode_s = time.perf_counter() - self._start_s - state.prefill_s
        state.sampled.append(token)
        if config.top_logprobs is not None:
            state.logprobs.append(token_logprob(np.asarray(self._logits.popleft())[0], token, config.top_logprobs))
        if token in config.end_tokens:
            state.stop = "eos"
        else:
            state.tokens.append(token)
            text = config.detokenizer.push(token) if config.detokenizer else ""
            if config.detokenizer and config.detokenizer.stopped:
                state.stop = "stop"
            elif len(state.sampled) == config.max_tokens:
                state.stop = config.limit_reason
        if state.stop and config.detokenizer:
            text += config.detokenizer.finish()
        state.text += text
        return text


def speculating(
    config: SpeculativeConfig | None, model: Model, sequence: TokenSequence, state: RequestState, owner: Hashable = None
) -> AbstractContextManager[Speculator | None]:
    if config is None:
        return nullcontext()
    prompt, max_tokens = state.prompt_tokens, state.config.max_tokens
    return Speculator(config, model, sequence, prompt, max_tokens, state.draft_stats, owner)


def decode(
    model: Model,
    sequence: TokenSequence,
    logits: mx.array,
    sampler: Sampler,
    count: int,
    speculator: Speculator | None,
) -> Generator[int, None, None]:
    """Yield up to `count` tokens. However this ends, the sequence then holds every yielded token except the last."""
    if speculator:
        tokens = speculative_steps(model, sequence, logits, sampler, count, speculator)
    else:
        tokens = decode_loop.pipelined_steps(model, sequence, logits, sampler, count)
    length = start = sequence.length
    try:
        for token in tokens:
            length += 1
            yield token
    finally:
        sequence.rewind(max(length - 1, start))


def generate(model: Model, cache: PrefixCache, speculation: SpeculativeConfig | None, state: RequestState) -> Pieces:
    """Yield the text that each token completes, which may be empty, and keep `state` up to date."""
    claim_mlx()
    with cache.acquire(state.prompt_tokens) as sequence, speculating(speculation, model, sequence, state) as speculator:
        state.cached_tokens, new = sequence.length, state.prompt_tokens[sequence.length :]
        with progress.task("Reading the prompt", len(new)) if len(new) > _LONG_PROMPT else nullcontext() as advance:
            output, max_tokens = OutputProcessor(state), state.config.max_tokens
            logits = decode_loop.prefill(model, sequence, new, advance)
        state.first_logits = np.array(logits)[0]
        output.end_prompt()
        tokens = decode(model, sequence, logits, output.sampler, max_tokens, speculator)
        with closing(tokens):
            for token in tokens:
                text = output.write(token)
                if state.stop:
                    break
                yield text
                claim_mlx()
    if state.sampled:
        yield text
