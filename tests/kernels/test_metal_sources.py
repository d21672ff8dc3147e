"""The source that MLX emits for our kernels: Apple's compiler accepts it, and its instructions are counted right."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import pytest

from benchmarks import kernel_sources
from benchmarks.apple_isa.cost_model import LoopCost, loop_cost
from metal_decode.errors import CheckError
from metal_decode.kernels.metal.source import KERNELS


@pytest.fixture(scope="module")
def sources():
    return kernel_sources.every_source()


@pytest.mark.slow
def test_the_sources_cover_every_kernel(sources):
    assert set(sources.values()) == set(KERNELS)


@pytest.mark.slow
@pytest.mark.apple_compiler
def test_apples_compiler_accepts_every_source(sources, tmp_path):
    """No GPU is used. As at run time, MLX's utils.h comes first."""
    compiler = ["xcrun", "-sdk", "macosx", "metal"]
    if not shutil.which("xcrun") or subprocess.run([*compiler, "--version"], capture_output=True).returncode:
        pytest.skip("Apple's Metal compiler needs a Mac with Xcode")

    def errors(numbered):
        number, source = numbered
        path = tmp_path / f"{sources[source]}_{number}.metal"
        path.write_text(f'#include "mlx/backend/metal/kernels/utils.h"\n{source}')
        include = Path(mx.__file__).parent / "include"
        command = [*compiler, "-fno-fast-math", f"-I{include}", "-c", path, "-o", f"{path}.air"]
        finished = subprocess.run(command, capture_output=True, text=True)
        return f"{path.name}: {finished.stderr}" if finished.returncode else None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(filter(None, pool.map(errors, enumerate(sources))))
    assert not failures, f"{len(failures)} of {len(sources)} sources failed. The first:\n{failures[0]}"


def mesa_log(*instructions):
    lines = [f"{2 * index:4x}: 0000 {instruction}\n" for index, instruction in enumerate(instructions)]
    return f"{''.join(lines)}CS shader: {len(lines)} instrs, 9 alu, 21 gprs, 1 loops, 3:4 spills:fills\n"


def test_only_the_arithmetic_of_the_inner_loop_is_counted():
    log = mesa_log(
        "fmul r9, r9, r9",  # Before the loop.
        "imul r7, r6, 144",  # An address.
        "load r0_r1, dr2, r7, i32, xy, a",
        "wait a",
        "shr r4, r0, 8",  # 4
        "and r4, r4, u1",  # 1
        "u16_to_f r5, r4h",  # 4
        "ffma r8, r5, r1, r8",  # 1
        "iadd r6, r6, 4",  # The loop counter.
        "jmp_any -16",
        "fadd r8, r8, r9",
        "jmp_any -22",
    )
    assert loop_cost(log) == LoopCost(cycles=10, float_instructions=1, loads=1, registers=11, spills=3)


def test_the_arithmetic_of_a_codebook_index_is_counted():
    log = mesa_log(
        "load r0, dr2, r7, i32, x, a",
        "shr r4, r0, 8",  # 4
        "load r5, dr10, r4, i32, x, a",
        "ffma r8, r5, r1, r8",  # 1
        "jmp_any -8",
    )
    assert loop_cost(log).cycles == 5


def test_an_instruction_of_unknown_cost_is_not_counted_as_free():
    with pytest.raises(CheckError, match="novel is unknown"):
        loop_cost(mesa_log("novel r1, r2", "fadd r0, r0, r1", "jmp_any -4"))
