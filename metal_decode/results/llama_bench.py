"""llama-bench's own JSON rows as arms. Only `samples_ns` is used: its averages are means of rates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath

from metal_decode.results.record import Arm, ModelFacts, is_pin

ENGINE = "llama-bench"

_GPU_BACKENDS = frozenset({"metal", "mtl", "cuda", "rocm", "hip", "vulkan", "sycl", "opencl", "musa", "cann"})
# llama-bench does not say what a step reads. For the headline file that is known, by its tensor bytes and parameters.
PER_TOKEN = {(4_139_650_112, 7_241_748_480): (4_065_919_808, 7_110_402_048)}
# Nor does it name its instruction sets. They are known for conda-forge's build 9222, by the commit that it reports.
_SSE3_BUILDS = {"3c585b3": ["AVX", "AVX2", "FMA", "F16C"]}


@dataclass(frozen=True)
class Row:
    """The keys that we use. Others come and go between builds."""

    build_commit: str
    model_filename: str
    model_size: int
    model_n_params: int
    n_threads: int
    n_prompt: int
    n_gen: int
    samples_ns: list[int]
    n_depth: int = 0
    n_gpu_layers: int = 0
    no_kv_offload: bool | int = False
    cpu_info: str = ""
    gpu_info: str = ""
    backends: str = ""
    devices: str = "auto"
    type_k: str = "f16"
    type_v: str = "f16"
    flash_attn: bool | int = False  # Later builds write -1 for "auto".
    n_batch: int = 0
    n_ubatch: int = 0
    test_time: str | None = None

    @property
    def file(self) -> str:
        return PureWindowsPath(self.model_filename).name  # It takes either kind of slash.

    @property
    def on_gpu(self) -> bool:
        """`n_gpu_layers` only echoes the option, even in a build with no GPU back end."""
        registered = _GPU_BACKENDS & set(re.findall(r"[a-z]+", self.backends.lower()))
        return bool(registered and self.gpu_info and self.n_gpu_layers and self.devices != "none")


def model_facts(row: Row) -> ModelFacts:
    weight_bytes, macs = PER_TOKEN.get((row.model_size, row.model_n_params), (None, None))
    return ModelFacts(
        name=row.file.removesuffix(".gguf"),
        synthetic=row.file.startswith("openchat-shape"),
        weight_bytes_per_token=weight_bytes,
        macs_per_token=macs,
        tensor_bytes=row.model_size,
        parameters=row.model_n_params,
        file=row.file,
    )


def ran(row: Row, model: ModelFacts) -> bool:
    """Whether the row is of this model, as far as its name and sizes can tell."""
    return (row.file, row.model_size, row.model_n_params) == (
        model.file,
        model.tensor_bytes,
        model.parameters,
    )


def label(commit: str, flash_attention: bool | None) -> str:
    flash = {True: " flash attention", False: "", None: " flash attention auto"}[flash_attention]
    return f"{ENGINE} {commit}{'' if is_pin(commit) else ' (not the pin)'}{flash}"


def _arm(row: Row, model: ModelFacts) -> Arm:
    flash = None if row.flash_attn == -1 else bool(row.flash_attn)
    return Arm(
        engine=ENGINE,
        mode="sync",
        device="gpu" if row.on_gpu else "cpu",
        kernels=row.backends,
        threads=row.n_threads,
        n_gen=0,
        depth=row.n_depth,
        samples_ns=[],
        label=label(row.build_commit, flash),
        detail=f"-ngl {row.n_gpu_layers} -b {row.n_batch} -ub {row.n_ubatch}",
        cache_type=row.type_k if row.type_k == row.type_v else f"{row.type_k}/{row.type_v}",
        build=row.build_commit,
        pinned=is_pin(row.build_commit),
        flash_attention=flash,
        missing_instructions=_SSE3_BUILDS.get(row.build_commit) if re.search("AMD|Intel", row.cpu_info) else None,
        partly_on_cpu=row.on_gpu and bool(row.no_kv_offload or 0 < row.n_gpu_layers <= (model.layers or 0)),
        other_file=None if ran(row, model) else f"{row.file}, with {row.model_size:,} bytes of tensors",
    )


def arms(rows: Sequence[Row], model: ModelFacts) -> list[Arm]:
    """A prompt test and a generation test with the same settings make one arm. Mixed (-pg) tests make none."""
    found: list[tuple[Arm, Arm]] = []  # The settings alone, and the arm.
    for row in rows:
        if row.n_prompt and row.n_gen:
            continue
        settings = _arm(row, model)
        free = (
            i
            for i, (same, arm) in enumerate(found)
            if same == settings and not (arm.n_gen if row.n_gen else arm.n_prompt)
        )
        if (index := next(free, len(found))) == len(found):
            found.append((settings, settings))
        arm = found[index][1]
        if row.n_gen:
            found[index] = settings, replace(arm, n_gen=row.n_gen, samples_ns=row.samples_ns)
        else:
            found[index] = settings, replace(arm, n_prompt=row.n_prompt, prefill_samples_ns=row.samples_ns)
    return [arm for _, arm in found]
