"""llama-bench's rows as arms. Only `samples_ns` is used: its averages are means of rates."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath

from metal_decode.results.record import Arm, ModelFacts, Printed, is_pin

ENGINE = "llama-bench"
UNNAMED_CHIP = "an unnamed machine"

_CPU_BACKENDS = frozenset({"cpu", "blas", "openblas", "accelerate", "zendnn", "amx"})
# Before `backends`, a row had a flag for each.
_BACKEND_FLAGS = ("cuda", "opencl", "vulkan", "kompute", "metal", "sycl", "gpu_blas", "blas")
# llama-bench does not say what a step reads. For the headline file that is known, by its tensor bytes and parameters.
PER_TOKEN = {(4_139_650_112, 7_241_748_480): (4_065_919_808, 7_110_402_048)}
# Nor does it name its instruction sets. They are known for conda-forge's build 9222, by the commit that it reports.
_SSE3_BUILDS = {"3c585b3": ["AVX", "AVX2", "FMA", "F16C"]}

_NOT_SETTINGS = re.compile(r"build_number|model_type|test|(avg|stddev|samples)_\w+")
# llama-bench's defaults, for the settings that an arm has no field for. Any other value, or key, might slow it.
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
    """One test. Keys come and go between builds: those that are not fields here are in `rest`."""

    build_commit: str
    model_filename: str
    model_size: int
    model_n_params: int
    n_threads: int
    n_prompt: int
    n_gen: int
    samples_ns: list[int]
    n_depth: int = 0
    n_gpu_layers: int | None = None  # A table may not say.
    no_kv_offload: bool | int = False
    cpu_info: str = ""
    gpu_info: str = ""
    backends: str = ""
    type_k: str = "f16"
    type_v: str = "f16"
    flash_attn: bool | int | None = False  # -1 is "auto". None where a table does not say.
    test_time: str | None = None
    rest: Mapping[str, object] = field(default_factory=dict)
    printed: Printed | None = None  # From a table or CSV, which has no samples.
    debug_build: bool = False  # llama-bench says so on stderr, and not in a row.

    @property
    def file(self) -> str:
        return PureWindowsPath(self.model_filename).name  # It takes either kind of slash.

    @property
    def is_mixed(self) -> bool:
        """Whether it is a -pg test, which times a prefill and decoding together."""
        return bool(self.n_prompt and self.n_gen)

    @property
    def backend_names(self) -> str:
        return self.backends or ",".join(name for name in _BACKEND_FLAGS if _plain(self.rest.get(name))) or "CPU"

    @property
    def has_gpu(self) -> bool:
        """`n_gpu_layers` only echoes the option, even in a build with no GPU back end."""
        if self.backends:  # They are only registered. A table names no chips, and so cannot show more than that.
            registered = set(re.findall(r"[a-z]+", self.backends.lower())) - _CPU_BACKENDS
            found = bool(registered and (self.gpu_info or (self.printed and not self.cpu_info)))
        else:
            found = self.backend_names not in ("CPU", "blas")
        return found and self.rest.get("devices") != "none"

    @property
    def on_gpu(self) -> bool:
        return self.has_gpu and self.n_gpu_layers != 0

    @property
    def names_rpc_server(self) -> bool:
        return bool(_RPC_SERVER.search(self.gpu_info) or _plain(self.rest.get("rpc")) or self.rest.get("rpc_servers"))

    @property
    def chip(self) -> str:
        """What computed. `cpu_info` may list a BLAS library first."""
        return " ".join(((self.on_gpu and self.gpu_info) or self.cpu_info).split()) or UNNAMED_CHIP

    def ran_on(self, chip: str) -> bool:
        return f", {' '.join(chip.split())}, " in f", {self.chip}, "

    def ran(self, model: ModelFacts) -> bool:
        """Whether it is of this model, as far as its name and sizes can tell."""
        name = model.file or ""
        # Where char is signed, llama-bench's JSON has this in place of each byte outside ASCII.
        garbled = "".join(chr(byte) if byte < 128 else "\ufffff" for byte in name.encode(errors="replace"))
        sizes = (self.model_size, self.model_n_params) == (model.tensor_bytes or 0, model.parameters or 0)
        return sizes and self.file in (name, garbled)

    def other_settings(self, unknown_are_defaults: bool) -> list[str]:
        known = {key: value for key, value in self.rest.items() if key in _DEFAULTS or not unknown_are_defaults}
        return [
            f"{key}={value if key in _DEFAULTS else _FOLDERS.sub('', str(value)[:4096])}"[:80]
            for key, value in sorted(known.items())
            if key not in _BACKEND_FLAGS
            and not _NOT_SETTINGS.fullmatch(key)
            and _plain(value) not in _DEFAULTS.get(key, ())
            and (self.on_gpu or (key, _plain(value)) not in _KEEP_OFF_THE_GPU.items())
        ]


def _plain(value: object) -> object:
    """Builds and formats differ in which values they quote."""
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
    build = f" {commit}{'' if is_pin(commit) else ' (not the pin)'}" if commit else ""
    return f"{ENGINE}{build}{flash}"


def _settings(row: LlamaBenchRow, model: ModelFacts, chip: str | None) -> Arm:
    flash = None if row.flash_attn == -1 else bool(row.flash_attn)
    options = {"-ngl": row.n_gpu_layers, "-b": row.rest.get("n_batch"), "-ub": row.rest.get("n_ubatch")}
    others = row.other_settings(unknown_are_defaults=chip is None)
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
        pinned=is_pin(row.build_commit) if row.build_commit else None,
        flash_attention=None if row.flash_attn is None else flash,
        missing_instructions=_SSE3_BUILDS.get(row.build_commit) if re.search("AMD|Intel", row.cpu_info) else None,
        partly_on_cpu=row.on_gpu and bool(row.no_kv_offload or 0 < (row.n_gpu_layers or 0) <= (model.layers or 0)),
        offloads_prefill=row.has_gpu and not row.on_gpu and not _plain(row.rest.get("no_op_offload")),
        debug_build=row.debug_build,
        uses_rpc=row.names_rpc_server,
        other_file=None if row.ran(model) else f"{row.file}, with {row.model_size:,} bytes of tensors",
        other_host=None if chip is None or row.ran_on(chip) else row.chip,
        other_settings=others,
    )


def arms(rows: Sequence[LlamaBenchRow], model: ModelFacts, chip: str | None) -> list[Arm]:
    """A prompt test and a generation test with the same settings make one arm. Mixed (-pg) tests make none.

    `chip` is the record's. It is None for rows that we have just run: those are from this machine, and a setting
    that we do not know was left at its default.
    """
    found: list[Arm] = []
    waiting: dict[tuple[str, bool], list[int]] = {}  # By settings, the arms that still lack a kind of test.
    for row in rows:
        if row.is_mixed:
            continue
        settings, generates = _settings(row, model, chip), bool(row.n_gen)
        key = repr((settings, row.printed is None))
        if partners := waiting.get((key, generates)):
            index = partners.pop(0)
        else:
            waiting.setdefault((key, not generates), []).append(index := len(found))
            found.append(settings)
        if row.printed:
            found[index] = replace(found[index], printed=[*found[index].printed, row.printed])
        elif generates:
            found[index] = replace(found[index], n_gen=row.n_gen, samples_ns=row.samples_ns)
        else:
            found[index] = replace(found[index], n_prompt=row.n_prompt, prefill_samples_ns=row.samples_ns)
    return found
