"""Converts llama-bench's JSON rows to arms. It uses only `samples_ns`: llama-bench's averages are means of rates."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath

from metal_decode.results.record import Arm, ModelFacts, Printed, is_pinned_commit

ENGINE = "llama-bench"
UNNAMED_CHIP = "an unnamed machine"

_CPU_BACKENDS = frozenset({"cpu", "blas", "openblas", "accelerate", "zendnn", "amx"})
# Builds from before the `backends` key have one flag for each back end.
_BACKEND_FLAGS = ("cuda", "opencl", "vulkan", "kompute", "metal", "sycl", "gpu_blas", "blas")
# openchat-3.5's (weight bytes, MACs) per token, which llama-bench does not report, by (tensor bytes, parameters).
PER_TOKEN = {(4_139_650_112, 7_241_748_480): (4_065_919_808, 7_110_402_048)}
# Missing instruction sets, which llama-bench does not report, by commit. This is conda-forge's build 9222.
_SSE3_BUILDS = {"3c585b3": ["AVX", "AVX2", "FMA", "F16C"]}

_NOT_SETTINGS = re.compile(r"build_number|model_type|test|(avg|stddev|samples)_\w+")
# llama-bench's defaults for the settings that Arm has no field for. Any other value, or unknown key, might slow it.
_DEFAULTS: dict[str, tuple[object, ...]] = {
    "n_batch": (2048,),
    "n_ubatch": (512,),
    "cpu_mask": ("0x0",),
    "poll": (50,),
    "split_mode": ("layer",),
    "devices": ("auto",),
    "tensor_buft_overrides": ("none",),
    "defrag_thold": (-1,),
    "load_mode": ("auto", "mmap"),
    "lazy_mode": ("auto",),
    **dict.fromkeys(("use_mmap", "f16_kv", "mul_mat_q", "repack"), (1,)),
    **dict.fromkeys(("cpu_strict", "n_cpu_moe", "main_gpu", "tensor_split", "use_direct_io", "embeddings"), (0,)),
    **dict.fromkeys(("no_op_offload", "no_host", "fit_target", "fit_min_ctx", "rpc"), (0,)),
}
_KEEP_OFF_THE_GPU = {"devices": "none", "no_op_offload": 1}  # These are fair settings for a run on the CPU.
_RPC_SERVER = re.compile(r"[\w\]]:\d{2,5}(?:,|$)|\bRPC")
_FOLDERS = re.compile(r"""[^,\[\]'"]*[\\/]""")


@dataclass(frozen=True, kw_only=True)
class LlamaBenchRow:
    """One llama-bench test. Keys vary between builds, so any key that is not a field goes into `rest`."""

    build_commit: str
    model_filename: str
    model_size: int
    model_n_params: int
    n_threads: int
    n_prompt: int
    n_gen: int
    samples_ns: list[int]
    n_depth: int = 0
    n_gpu_layers: int | None = None  # None if a table does not say.
    no_kv_offload: bool | int = False
    cpu_info: str = ""
    gpu_info: str = ""
    backends: str = ""
    type_k: str = "f16"
    type_v: str = "f16"
    flash_attn: bool | int | None = False  # -1 is "auto". None where a table does not say.
    test_time: str | None = None
    rest: Mapping[str, object] = field(default_factory=dict)
    printed: Printed | None = None  # Set for a row from a table or CSV, which have no samples.
    debug_build: bool = False  # llama-bench says so on stderr, and not in a row.

    @property
    def file(self) -> str:
        return PureWindowsPath(self.model_filename).name  # PureWindowsPath accepts both kinds of slash.

    @property
    def is_mixed(self) -> bool:
        """Whether it is a -pg test, which times a prefill and decoding together."""
        return bool(self.n_prompt and self.n_gen)

    @property
    def backend_names(self) -> str:
        return self.backends or ",".join(name for name in _BACKEND_FLAGS if _unquoted(self.rest.get(name))) or "CPU"

    @property
    def has_gpu(self) -> bool:
        """`n_gpu_layers` only echoes the option, even in a build with no GPU back end."""
        if self.backends:  # A listed back end may have no device, so require gpu_info, except from a table.
            registered = set(re.findall(r"[a-z]+", self.backends.lower())) - _CPU_BACKENDS
            has_device = bool(registered and (self.gpu_info or (self.printed and not self.cpu_info)))
        else:
            has_device = self.backend_names not in ("CPU", "blas")
        return has_device and self.rest.get("devices") != "none"

    @property
    def on_gpu(self) -> bool:
        return self.has_gpu and self.n_gpu_layers != 0

    @property
    def names_rpc_server(self) -> bool:
        rpc_option = _unquoted(self.rest.get("rpc")) or self.rest.get("rpc_servers")
        return bool(rpc_option or _RPC_SERVER.search(self.gpu_info))

    @property
    def chip(self) -> str:
        """The chip that ran the test. `cpu_info` may list a BLAS library before it."""
        return " ".join(((self.on_gpu and self.gpu_info) or self.cpu_info).split()) or UNNAMED_CHIP

    def ran_on(self, chip: str) -> bool:
        return f", {' '.join(chip.split())}, " in f", {self.chip}, "

    def ran(self, model: ModelFacts) -> bool:
        """Return whether the test ran this model, judging by the file name and the sizes."""
        name = model.file or ""
        # Where char is signed, llama-bench's JSON garbles each non-ASCII byte like this.
        garbled = "".join(chr(byte) if byte < 128 else "\ufffff" for byte in name.encode(errors="replace"))
        same_sizes = (self.model_size, self.model_n_params) == (model.tensor_bytes or 0, model.parameters or 0)
        return same_sizes and self.file in (name, garbled)

    def other_settings(self, unknown_are_defaults: bool) -> list[str]:
        known = {key: value for key, value in self.rest.items() if key in _DEFAULTS or not unknown_are_defaults}
        return [
            f"{key}={value if key in _DEFAULTS else _FOLDERS.sub('', str(value)[:4096])}"[:80]
            for key, value in sorted(known.items())
            if key not in _BACKEND_FLAGS
            and not _NOT_SETTINGS.fullmatch(key)
            and _unquoted(value) not in _DEFAULTS.get(key, ())
            and (self.on_gpu or (key, _unquoted(value)) not in _KEEP_OFF_THE_GPU.items())
        ]


def _unquoted(value: object) -> object:
    """Turn a quoted number into a number: builds and formats differ in which values they quote."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def warns_of_debug_build(log: str) -> bool:
    return bool(re.search(r"warning: (?:asserts enabled|debug build|sanitizer enabled)", log))


def model_facts(row: LlamaBenchRow) -> ModelFacts:
    weight_bytes, macs = PER_TOKEN.get((row.model_size, row.model_n_params), (None, None))
    return ModelFacts(
        name=row.file.removesuffix(".gguf"),
        synthetic=row.file.startswith("openchat-shape"),
        weight_bytes_per_token=weight_bytes,
        macs_per_token=macs,
        tensor_bytes=row.model_size or None,
        parameters=row.model_n_params or None,
        file=row.file,
    )


def label(commit: str, flash_attention: bool | None) -> str:
    flash = {True: " flash attention", False: "", None: " flash attention auto"}[flash_attention]
    build = f" {commit}{'' if is_pinned_commit(commit) else ' (not the pinned build)'}" if commit else ""
    return f"{ENGINE}{build}{flash}"


def _base_arm(row: LlamaBenchRow, model: ModelFacts, chip: str | None) -> Arm:
    flash = None if row.flash_attn == -1 else bool(row.flash_attn)
    options = {"-ngl": row.n_gpu_layers, "-b": row.rest.get("n_batch"), "-ub": row.rest.get("n_ubatch")}
    return Arm(
        engine=ENGINE,
        mode="sync",
        device="gpu" if row.on_gpu else "cpu",
        kernels=row.backend_names,
        threads=row.n_threads,
        n_gen=0,
        depth=row.n_depth,
        samples_ns=[],
        label=label(row.build_commit, flash),
        detail=" ".join(f"{flag} {value}" for flag, value in options.items() if value is not None),
        cache_type=row.type_k if row.type_k == row.type_v else f"{row.type_k}/{row.type_v}",
        build=row.build_commit or None,
        pinned=is_pinned_commit(row.build_commit) if row.build_commit else None,
        flash_attention=None if row.flash_attn is None else flash,
        missing_instructions=_SSE3_BUILDS.get(row.build_commit) if re.search("AMD|Intel", row.cpu_info) else None,
        partly_on_cpu=row.on_gpu and bool(row.no_kv_offload or 0 < (row.n_gpu_layers or 0) <= (model.layers or 0)),
        offloads_prefill=row.has_gpu and not row.on_gpu and not _unquoted(row.rest.get("no_op_offload")),
        debug_build=row.debug_build,
        uses_rpc=row.names_rpc_server,
        other_file=None if row.ran(model) else f"{row.file}, with {row.model_size:,} bytes of tensors",
        other_host=None if chip is None or row.ran_on(chip) else row.chip,
        other_settings=row.other_settings(unknown_are_defaults=chip is None),
    )


def arms(rows: Sequence[LlamaBenchRow], model: ModelFacts, chip: str | None) -> list[Arm]:
    """Merge each prompt test with a generation test of the same settings into one arm. Skip mixed (-pg) tests.

    `chip` is the record's chip. Pass None for rows that we have just run: they come from this machine, and any
    setting that we do not know was left at its default.
    """
    merged: list[Arm] = []
    waiting: dict[tuple[str, bool], list[int]] = {}  # Arms that lack one test, by (settings, lacks generation).
    for row in rows:
        if row.is_mixed:
            continue
        arm, generates = _base_arm(row, model, chip), bool(row.n_gen)
        key = repr((arm, row.printed is None))
        if partners := waiting.get((key, generates)):
            index = partners.pop(0)
        else:
            waiting.setdefault((key, not generates), []).append(index := len(merged))
            merged.append(arm)
        if row.printed:
            merged[index] = replace(merged[index], printed=[*merged[index].printed, row.printed])
        elif generates:
            merged[index] = replace(merged[index], n_gen=row.n_gen, samples_ns=row.samples_ns)
        else:
            merged[index] = replace(merged[index], n_prompt=row.n_prompt, prefill_samples_ns=row.samples_ns)
    return merged
