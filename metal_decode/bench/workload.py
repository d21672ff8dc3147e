"""The workload that every engine runs in a benchmark, and the measurement that it returns."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from metal_decode.bench.accuracy import ReferenceLogits
from metal_decode.bench.speculative.dataset import PromptSet
from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.record import Arm, Mode, ModelFacts
from metal_decode.utils.diagnostics import Notice

MODES: tuple[Mode, ...] = ("sync", "pipelined")  # The modes that time steps. `prompt_set` selects the speculative mode.
PIPELINE_DEPTH = 2  # Positions that a pipelined repetition uses before its clock starts.


@dataclass(frozen=True, kw_only=True)
class Workload:
    n_gen: int = 32
    repetitions: int = 5
    n_prompt: int = 0
    depths: tuple[int, ...] = (0,)
    widths: tuple[int, ...] = (1,)
    modes: tuple[Mode, ...] = MODES
    prompt_set: PromptSet | None = None
    threads: int | None = None
    kernels: str = "auto"
    cache_type: str = "f16"
    peer_cache_type: str = "f16"  # The type that our kernels really keep, which peers must match. It may be "f32".
    flash_attention: tuple[bool, ...] = (False, True)  # The settings at which llama-cpp-python is timed.
    reference_logits: ReferenceLogits | None = None  # Set to measure accuracy too.

    def __post_init__(self) -> None:
        if self.n_gen == self.n_prompt == 0:
            raise InputError("-n and -p are both 0, so there is nothing to time; raise one of them")
        limits = [("-n", self.n_gen, 0), ("-r", self.repetitions, 1), ("-p", self.n_prompt, 0)]
        limits += [*(("-d", depth, 0) for depth in self.depths), *(("--width", width, 1) for width in self.widths)]
        for option, value, minimum in limits:
            if value < minimum:
                raise InputError(f"{option} is {value}; it must be at least {minimum}")
        if not self.depths or not (self.modes or self.prompt_set) or not set(self.modes) <= set(MODES):
            raise InputError("give at least one depth, and at least one of the modes sync, pipelined and speculative")
        if not self.widths or (max(self.widths) > 1 and "sync" not in self.modes):
            raise InputError("only the sync mode has passes of several tokens; add --mode sync, or leave out --width")

    @property
    def needs_flash_attention(self) -> bool:
        """llama.cpp can quantize the values of its KV cache only with flash attention."""
        return self.peer_cache_type == "q8_0"

    def tokens(self, width: int) -> int:
        """Return the tokens in one repetition: n_gen, rounded up to whole forward passes."""
        return self.n_gen + -self.n_gen % width

    def positions(self, depth: int) -> int:
        pipelined = self.n_gen + PIPELINE_DEPTH if "pipelined" in self.modes else 0
        return depth + max(self.n_prompt, pipelined, *map(self.tokens, self.widths))

    def prefill_samples(self, depth: int, time_ns: Callable[[], int]) -> list[int]:
        """Time the prefills at one depth. The first depth's warm-up serves for the rest."""
        n_warm_ups = depth == min(self.depths)
        return [time_ns() for _ in range(n_warm_ups + self.repetitions)][n_warm_ups:] if self.n_prompt else []

    @property
    def max_positions(self) -> int:
        steps = self.positions(max(self.depths)) if self.modes else 0
        return max(steps, self.prompt_set.positions if self.prompt_set else 0)

    @property
    def timed_tokens(self) -> int:
        """A lower bound on the tokens that one engine is timed on in a round."""
        return self.prompt_set.max_tokens if self.prompt_set else self.n_gen * self.repetitions

    def require_fit(self, checkpoint: Checkpoint) -> None:
        needed, context = self.max_positions, checkpoint.config.context_length
        if needed > context:
            raise InputError(
                f"this run needs {needed} positions at depth {max(self.depths)}, and the model's context "
                f"holds {context}; lower -d, -p or -n"
            )

    def for_round(self, number: int, rounds: int) -> "Workload":
        prompt_set = self.prompt_set and self.prompt_set.for_round(number, rounds)
        return replace(self, prompt_set=prompt_set, reference_logits=None if number else self.reference_logits)


def sweep_argv(workloads: Sequence[Workload], default_modes: Collection[Mode] = ()) -> list[str]:
    """Return the options that reproduce these workloads, in a command that runs `default_modes` without --mode."""

    def listed(option: str, values: Iterable[int | None]) -> list[str]:
        text = ",".join(str(value) for value in dict.fromkeys(values) if value is not None)
        return [option, text] if text else []

    first, argv = workloads[0], []
    stepped, prompt_sets = [w for w in workloads if w.modes], [w.prompt_set for w in workloads if w.prompt_set]
    n_gen = listed("-n", (w.n_gen for w in stepped)), listed("-n", (p.max_tokens for p in prompt_sets))
    repetitions = listed("-r", (w.repetitions for w in stepped)), listed("-r", (p.repetitions for p in prompt_sets))
    for for_steps, for_prompts in (n_gen, repetitions):
        if for_steps == for_prompts or not (for_steps and for_prompts):  # Otherwise each mode used its own default.
            argv += for_steps or for_prompts
    argv += listed("-p", (w.n_prompt for w in stepped)) + listed("-d", stepped[0].depths if stepped else ())
    argv += listed("--width", first.widths) if first.widths != (1,) else []
    argv += [*listed("-t", (w.threads for w in workloads)), "--kernels", first.kernels]
    argv += ["--cache-type", first.cache_type] if first.cache_type != "f16" else []
    if prompt_sets or set(first.modes) != set(default_modes):
        argv += [arg for mode in first.modes for arg in ("--mode", mode)]
    return argv + (["--mode", "speculative", *prompt_sets[0].argv()] if prompt_sets else [])


@dataclass(frozen=True)
class Measurement:
    arms: list[Arm]
    notices: list[Notice] = field(default_factory=list)


class RandomTokens:
    """Generates the same kind of input as llama-bench: BOS, then random ids."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._random = np.random.default_rng(0)
        self._size = checkpoint.config.vocab_size
        self._bos = checkpoint.vocabulary.bos if checkpoint.vocabulary else None

    def take(self, count: int) -> list[int]:
        tokens = self._random.integers(0, self._size, count).tolist()
        return tokens if self._bos is None else [self._bos, *tokens[1:]][:count]


def model_facts(checkpoint: Checkpoint, sha256: str | None = None) -> ModelFacts:
    return ModelFacts(
        name=checkpoint.name,
        synthetic=checkpoint.synthetic,
        weight_bytes_per_token=checkpoint.weight_bytes_per_token,
        macs_per_token=checkpoint.macs_per_token,
        tensor_bytes=sum(tensor.data.size for tensor in checkpoint.tensors.values()),
        parameters=sum(tensor.size for tensor in checkpoint.tensors.values()),
        architecture=checkpoint.config.architecture,
        layers=checkpoint.config.layers,
        tensor_types=checkpoint.tensor_types,
        file=checkpoint.paths[0].name,
        file_bytes=checkpoint.file_bytes,
        sha256=sha256,
    )
