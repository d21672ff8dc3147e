"""The result record, schema 1. docs/results.md describes each key.

Saved records must open in every later release: add fields with defaults, and never change or remove one.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from metal_decode.utils.diagnostics import Check, Notice, Step

OURS = "metal-decode"
PINNED_COMMIT = "b25346221dadb9101aa9dda55431dde4d3596943"

UNKNOWN = "unknown"  # The device, kernels or cache type of a server that does not reveal them.
_QUANTIZATION = re.compile(r"(?<![A-Z\d])(?:I?Q\d(?:_(?:[01K]|X{0,2}[SML]|NL))+|B?F16|F32|MXFP4)(?![A-Z\d])")

ServedMode = Literal["chat", "agent"]
Mode = Literal["sync", "pipelined", "speculative", ServedMode]
# For a server, the two prefills are times to first token. Only a server has the last two phases.
Phase = Literal["decode", "prefill", "cached prefill", "throughput"]
Verdict = Literal["faster", "slower", "inconclusive", "invalid"]


@dataclass(frozen=True)
class SplitStep:
    orchestration_ns: int
    device_ns: int


@dataclass(frozen=True)
class Printed:
    """A speed as llama-bench's table or CSV prints it: a mean of rates, without samples."""

    test: str
    tokens_per_s: float
    deviation: float


@dataclass(frozen=True, kw_only=True)
class Answer:
    """One timed answer in the speculative mode. Its first token comes from the prefill, and is not counted."""

    prompt: int  # The prompt's index in the prompt set.
    category: str
    tokens: int
    passes: int
    drafted: int
    accepted: int
    # The same prompt without drafts, in the same process.
    plain_tokens: int
    plain_ns: int
    same_tokens: bool


@dataclass(frozen=True, kw_only=True)
class Request:
    """One streamed request to a server, by the client's clock. Its decode time is in the arm's `samples_ns`."""

    turn: int  # Turn 0 shares no prefix with any earlier request. Later turns continue a conversation.
    start_ns: int  # From the start of the arm's first request in this round.
    first_token_ns: int  # From the request's start to the first chunk with content.
    longest_gap_ns: int  # Between two chunks with content.
    tokens: int
    timed_tokens: int  # The tokens that came after the first chunk.
    # These two are None if the server does not report them.
    prompt_tokens: int | None
    cached_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class Reproducible:
    """Whether a server's greedy text stayed the same."""

    repeated: bool
    cached: bool
    concurrent: bool | None  # None if the server failed on concurrent requests.


@dataclass(frozen=True, kw_only=True)
class Gains:
    """The effect of speculative decoding on a group of answers."""

    prompts: int
    tokens: int
    ms_per_token: float
    plain_ms_per_token: float
    tokens_per_pass: float
    speedup_over_plain: float
    speedup_interval: tuple[float, float] | None
    same_tokens: bool


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One stage of a pipeline parallel model. The ranks hold consecutive layers, in order."""

    layers: int
    kernels: str
    detail: str
    threads: int
    peak_memory_bytes: int
    device_ns: list[int]  # One entry per step.
    device_ms: float | None = None  # The mean of `device_ns`.


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    name: str
    synthetic: bool
    # These two are None only in a record made from llama-bench's output alone.
    weight_bytes_per_token: int | None
    macs_per_token: int | None
    tensor_bytes: int | None = None
    parameters: int | None = None
    architecture: str | None = None
    layers: int | None = None
    tensor_types: dict[str, int] = field(default_factory=dict)
    file: str | None = None
    file_bytes: int | None = None
    sha256: str | None = None

    @property
    def quantization(self) -> str | None:
        """The type in the file's name, such as Q4_K_S, or else the commonest type of its quantized tensors."""
        if named := _QUANTIZATION.findall((self.file or "").upper()):
            return named[-1]
        counts = {name: count for name, count in self.tensor_types.items() if name != "F32"} or self.tensor_types
        return max(counts, key=counts.__getitem__, default=None)


@dataclass(frozen=True, kw_only=True)
class Host:
    chip: str
    cpu_model: str | None = None  # An x86 CPU's family and model. Virtual machines give many CPUs one name.
    system: str | None = None
    cores: int | None = None
    memory_bytes: int | None = None
    read_gb_per_s: float | None = None
    read_by_threads: list[tuple[int, float]] = field(default_factory=list)  # (threads, GB/s), in a CPU sweep of -t.
    read_interval: tuple[float, float] | None = None  # Of `read_gb_per_s`, which is the mean of its probes.
    read_probes: list[tuple[int, float]] = field(default_factory=list)  # (threads, GB/s), taken between the timings.
    peak_gb_per_s: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    commit: str | None = None

    @property
    def name(self) -> str:
        return f"{self.chip} ({self.cpu_model})" if self.cpu_model else self.chip

    @property
    def build(self) -> str | None:
        """Our version and commit."""
        return " ".join(filter(None, [self.versions.get(OURS), self.commit])) or None


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One engine on one workload."""

    engine: str
    mode: Mode
    device: str
    kernels: str
    threads: int  # 0 if a pasted table does not say.
    n_gen: int
    depth: int
    samples_ns: list[int]
    width: int = 1  # Tokens in each forward pass. A step is one pass, while `n_gen` counts tokens.
    label: str = ""
    detail: str = ""
    cache_type: str = "f16"
    n_prompt: int = 0
    prefill_samples_ns: list[int] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)  # The round of each repetition. Empty in one process.
    control: bool = False  # The -t 1 arm of llama-bench, or our engine as its own peer.
    command: list[str] = field(default_factory=list)

    peak_memory_bytes: int | None = None
    mean_kl: float | None = None  # KL divergence from `reference`, decoding `kl_positions` tokens of a fixed text.
    kl_positions: int | None = None

    # The speculative mode. `n_gen` is the token limit of an answer, and samples_ns[i] is the time of answers[i].
    draft: str | None = None
    draft_sha256: str | None = None
    prompts: str | None = None
    answers: list[Answer] = field(default_factory=list)

    # A server. `n_gen` is the token limit of an answer, and samples_ns[i] is the decode time of requests[i].
    concurrency: int | None = None
    requests: list[Request] = field(default_factory=list)
    reproducible: Reproducible | None = None
    url: str | None = None  # Set if the server was already running.
    checked: list[str] = field(default_factory=list)  # What is known about a peer's set-up, such as "file".
    unchecked: list[str] = field(default_factory=list)
    failure: str | None = None  # Why the arm dropped out of the later rounds.

    # Peers.
    build: str | None = None
    pinned: bool | None = None
    flash_attention: bool | None = None
    missing_instructions: list[str] | None = None  # Vector extensions that the CPU has and the build lacks, if known.
    partly_on_cpu: bool = False  # A GPU run that kept some layers or the KV cache on the CPU.
    offloads_prefill: bool = False  # A CPU run in which llama.cpp still sends large batches to a GPU.
    debug_build: bool = False  # The build has asserts or a sanitizer on, or is not optimized.
    uses_rpc: bool = False  # llama-bench's row names an RPC server.
    other_file: str | None = None  # The file that the peer ran, if it is not the record's.
    other_host: str | None = None  # The chip that the peer ran on, if it is not the record's.
    other_settings: list[str] = field(default_factory=list)  # Non-default settings that might slow the peer.
    peer_args: str | None = None  # The user's --peer-args, or the options of a --server command.
    peer_model: ModelFacts | None = None  # The user's --peer-model, which this arm ran in place of the record's model.
    printed: list[Printed] = field(default_factory=list)  # Speeds from a table or CSV, in place of samples.

    # Our engine.
    checks: list[Check] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    split_steps: list[SplitStep] = field(default_factory=list)
    device_time_source: str | None = None
    gpu_counter_ms: float | None = None
    streamed_bytes_per_token: int | None = None
    kv_bytes_per_token: int | None = None
    ranks: list[Rank] = field(default_factory=list)  # Only with --distributed.
    wire_ns: list[int] = field(default_factory=list)  # Each step's network time between the ranks.

    # Derived from the above by `stats.summarize`.
    ms_per_token: float | None = None
    tokens_per_s: float | None = None
    tokens_per_s_low: float | None = None
    tokens_per_s_high: float | None = None
    cov: float | None = None
    gb_per_s: float | None = None
    gmac_per_s: float | None = None
    read_bandwidth_share: float | None = None
    peak_bandwidth_share: float | None = None
    prefill_tokens_per_s: float | None = None
    first_token_ms: float | None = None
    cached_first_token_ms: float | None = None
    total_tokens_per_s: float | None = None
    longest_gap_ms: float | None = None
    cached_share: float | None = None
    step_cov: float | None = None
    step_p50_ms: float | None = None
    step_p99_ms: float | None = None
    orchestration_ms: float | None = None
    orchestration_cov: float | None = None
    device_ms: float | None = None
    device_cov: float | None = None
    wire_ms: float | None = None
    plain_ms_per_token: float | None = None
    tokens_per_pass: float | None = None
    speedup_over_plain: float | None = None
    speedup_interval: tuple[float, float] | None = None
    same_tokens: bool | None = None
    categories: dict[str, Gains] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        return self.engine == OURS and not self.control

    @property
    def is_other_install(self) -> bool:
        """Whether the arm is another install of our engine, run with --peer-python."""
        return self.engine == OURS and self.control and self.build is not None

    @property
    def is_variant(self) -> bool:
        """Whether the user asked for this peer to differ from our arm, with --peer-args or --peer-model."""
        return bool(self.peer_args or self.peer_model)

    @property
    def title(self) -> str:
        return self.series + (f", depth {self.depth}" if self.depth else "")

    @property
    def series(self) -> str:
        """The title without the depth. The sync mode goes unnamed, because it is what llama-bench times."""
        mode = "" if self.mode in ("sync", "speculative") else self.mode
        parts = [self.label or self.engine, mode, self.draft and f"draft {self.draft}"]
        parts += [
            f"width {self.width}" if self.width != 1 else "",
            f"concurrency {self.concurrency}" if self.concurrency else "",
        ]
        return ", ".join(filter(None, parts))

    def test(self, phase: Phase) -> str:
        """Name the work as llama-bench does, such as tg32 @ d512. A server's phases keep plain names."""
        if self.requests:
            return {"prefill": "first token", "cached prefill": "warm first token"}.get(phase, phase)
        return f"{'tg' if phase == 'decode' else 'pp'}{self.tokens(phase)}" + (
            f" @ d{self.depth}" if self.depth else ""
        )

    def samples(self, phase: Phase) -> list[int]:
        if self.requests and phase in ("prefill", "cached prefill"):
            return [request.first_token_ns for request in self.requests if (phase == "prefill") != bool(request.turn)]
        if phase == "decode" or self.requests:
            return self.samples_ns
        return self.prefill_samples_ns if phase == "prefill" else []

    def tokens(self, phase: Phase) -> int:
        return self.n_gen if phase in ("decode", "throughput") else self.n_prompt


@dataclass(frozen=True, kw_only=True)
class Comparison:
    arm: int
    peer: int
    speedup: float
    interval: tuple[float, float] | None  # None where there are too few samples for one.
    verdict: Verdict
    phase: Phase = "decode"
    interleaved: bool = True
    reason: str | None = None
    # The time saved per token, in two parts. They are bounds: a step with no breakdown counts as all device time.
    device_gain_ms: float | None = None
    orchestration_gain_ms: float | None = None


StopReason = Literal["precision reached", "time up", "no valid comparison"]


@dataclass(frozen=True)
class Precision:
    """How far a run with --precision or --max-time came. A width is half an interval, as a share of its speed-up."""

    target: float | None
    widest: float | None  # Among the valid comparisons.
    rounds: int
    seconds: float
    short_turns: bool
    stopped: StopReason | None  # None if the run was still going.

    @property
    def summary(self) -> str:
        turns = " of short turns" if self.short_turns else ""
        widest = "no valid interval" if self.widest is None else f"a widest interval of ±{self.widest:.1%}"
        target = f", against a target of ±{self.target:.1%}" if self.target else ""
        rounds = f"{self.rounds} round{'' if self.rounds == 1 else 's'}{turns} in {self.seconds:.0f} s"
        return f"{rounds} gave {widest}{target}{f': {self.stopped}' if self.stopped else ''}."


@dataclass(frozen=True, kw_only=True)
class Record:
    schema: Literal[1]
    model: ModelFacts
    host: Host
    thread_asymmetry: str
    warnings: list[Notice]
    arms: list[Arm]
    comparisons: list[Comparison]
    created: str | None = None
    command: list[str] = field(default_factory=list)
    precision: Precision | None = None


def is_pinned_commit(commit: str) -> bool:
    return len(commit) >= 7 and PINNED_COMMIT.startswith(commit)
