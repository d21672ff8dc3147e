"""What every arm is asked to do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from metal_decode.bench.accuracy import ReferenceLogits
from metal_decode.bench.speculative.dataset import PromptSet
from metal_decode.errors import InputError
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.record import Arm, Mode, ModelFacts
from metal_decode.utils.diagnostics import Notice

MODES: tuple[Mode, ...] = ("sync", "pipelined")  # Those that time steps. The speculative mode is a `PromptSet`.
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
    cache_type: str = "f16"  # For the peers, which follow what our kernels use.
    reference_logits: ReferenceLogits | None = None  # To measure accuracy against.

    def __post_init__(self) -> None:
        limits = [("-n", self.n_gen, 1), ("-r", self.repetitions, 1), ("-p", self.n_prompt, 0)]
        limits += [*(("-d", depth, 0) for depth in self.depths), *(("--width", width, 1) for width in self.widths)]
        for option, value, least in limits:
            if value < least:
                raise InputError(f"{option} is {value}; it must be at least {least}")
        if not self.depths or not (self.modes or self.prompt_set) or not set(self.modes) <= set(MODES):
            raise InputError("give at least one depth, and at least one of the modes sync, pipelined and speculative")
        if not self.widths or (max(self.widths) > 1 and "sync" not in self.modes):
            raise InputError("only the sync mode has passes of several tokens; add --mode sync, or leave out --width")

    def tokens(self, width: int) -> int:
        """In a repetition: whole passes."""
        return self.n_gen + -self.n_gen % width

    def positions(self, depth: int) -> int:
        pipelined = (self.n_gen + PIPELINE_DEPTH) * ("pipelined" in self.modes)
        return depth + max(self.n_prompt, pipelined, *map(self.tokens, self.widths))

    @property
    def most_positions(self) -> int:
        steps = self.positions(max(self.depths)) if self.modes else 0
        return max(steps, self.prompt_set.positions if self.prompt_set else 0)

    @property
    def timed_tokens(self) -> int:
        """At least, in one turn."""
        return self.prompt_set.max_tokens if self.prompt_set else self.n_gen * self.repetitions

    def require_fit(self, checkpoint: Checkpoint) -> None:
        needed, context = self.most_positions, checkpoint.config.context_length
        if needed > context:
            raise InputError(
                f"this run needs {needed} positions at depth {max(self.depths)}, and the model's context "
                f"holds {context}; lower -d, -p or -n"
            )

    def for_round(self, number: int, rounds: int) -> "Workload":
        """One round's."""
        return replace(
            self,
            prompt_set=self.prompt_set and self.prompt_set.for_round(number, rounds),
            reference_logits=None if number else self.reference_logits,
        )


def options(workloads: Sequence[Workload]) -> list[str]:
    """A sweep, as the command line spells it."""

    def listed(option: str, values: Iterable[int | None]) -> list[str]:
        text = ",".join(str(value) for value in dict.fromkeys(values) if value is not None)
        return [option, text] if text else []

    timed, asked = [w for w in workloads if w.modes], [w.prompt_set for w in workloads if w.prompt_set]
    counts = [(listed("-n", (w.n_gen for w in timed)), listed("-n", (p.max_tokens for p in asked)))]
    counts += [(listed("-r", (w.repetitions for w in timed)), listed("-r", (p.repetitions for p in asked)))]
    # Where they differ, each mode had its default.
    words = [
        word for steps, answers in counts if steps == answers or not (steps and answers) for word in steps or answers
    ]
    words += listed("-p", (w.n_prompt for w in timed)) + listed("-d", timed[0].depths if timed else ())
    words += listed("--width", workloads[0].widths) * (workloads[0].widths != (1,))
    words += [*listed("-t", (w.threads for w in workloads)), "--kernels", workloads[0].kernels]
    words += [word for mode in workloads[0].modes for word in ("--mode", mode)]
    return words + (["--mode", "speculative", *asked[0].options()] if asked else [])


@dataclass(frozen=True)
class Measurement:
    """What one process measured."""

    arms: list[Arm]
    notices: list[Notice] = field(default_factory=list)


class RandomTokens:
    """llama-bench's inputs: BOS, then random ids."""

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
