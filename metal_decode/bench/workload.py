"""What every arm is asked to do."""

from dataclasses import dataclass, field, replace

import numpy as np

from metal_decode.bench.prompting import Prompting
from metal_decode.errors import InputError
from metal_decode.findings import Notice
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.results.record import Arm, Mode, ModelFacts

MODES: tuple[Mode, ...] = ("sync", "pipelined")  # Those that time steps. The speculative mode is a `Prompting`.
PIPELINE_DEPTH = 2  # Positions that a pipelined repetition uses before its clock starts.


@dataclass(frozen=True, kw_only=True)
class Workload:
    n_gen: int = 32
    repetitions: int = 5
    n_prompt: int = 0
    depths: tuple[int, ...] = (0,)
    widths: tuple[int, ...] = (1,)
    modes: tuple[Mode, ...] = MODES
    prompting: Prompting | None = None
    threads: int | None = None
    kernels: str = "auto"
    cache_type: str = "f16"  # For the peers, which follow what our kernels use.

    def __post_init__(self) -> None:
        limits = [("-n", self.n_gen, 1), ("-r", self.repetitions, 1), ("-p", self.n_prompt, 0)]
        limits += [*(("-d", depth, 0) for depth in self.depths), *(("--width", width, 1) for width in self.widths)]
        for option, value, least in limits:
            if value < least:
                raise InputError(f"{option} is {value}; it must be at least {least}")
        if not self.depths or not (self.modes or self.prompting) or not set(self.modes) <= set(MODES):
            raise InputError("give at least one depth, and at least one of the modes sync, pipelined and speculative")
        if not self.widths or (max(self.widths) > 1 and "sync" not in self.modes):
            raise InputError("only the sync mode has passes of several tokens; give --width a list, and add that mode")

    def tokens(self, width: int) -> int:
        """In a repetition: whole passes."""
        return self.n_gen + -self.n_gen % width

    def positions(self, depth: int) -> int:
        pipelined = (self.n_gen + PIPELINE_DEPTH) * ("pipelined" in self.modes)
        return depth + max(self.n_prompt, pipelined, *map(self.tokens, self.widths))

    @property
    def most_positions(self) -> int:
        steps = self.positions(max(self.depths)) if self.modes else 0
        return max(steps, self.prompting.positions if self.prompting else 0)

    def require_fit(self, checkpoint: Checkpoint) -> None:
        needed, context = self.most_positions, checkpoint.config.context_length
        if needed > context:
            raise InputError(
                f"this run needs {needed} positions at depth {max(self.depths)}, and the model's context "
                f"holds {context}; lower -d, -p or -n"
            )

    def options(self) -> list[str]:
        """As the command line spells them."""
        words: list[object] = []
        counts = [(self.n_gen, self.repetitions)] * bool(self.modes)
        counts += [(self.prompting.max_tokens, self.prompting.repetitions)] if self.prompting else []
        for option, values in zip(("-n", "-r"), zip(*counts, strict=True), strict=True):
            words += [option, values[0]] * (len(set(values)) == 1)  # Otherwise each mode had its default.
        words += ["-p", self.n_prompt, "-d", ",".join(map(str, self.depths))] * bool(self.modes)
        words += ["--width", ",".join(map(str, self.widths))] * (self.widths != (1,))
        words += ["-t", self.threads] * (self.threads is not None) + ["--kernels", self.kernels]
        words += [word for mode in self.modes for word in ("--mode", mode)]
        words += ["--mode", "speculative", *self.prompting.options()] if self.prompting else []
        return list(map(str, words))

    def share(self, number: int, rounds: int) -> "Workload":
        """One round's."""
        return replace(self, prompting=self.prompting and self.prompting.share(number, rounds))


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
