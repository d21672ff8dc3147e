"""Builds driver.cpp for each instruction set, to run on this machine: natively, through SIMDe, or under qemu-user."""

import hashlib
import platform
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import ROOT, run_tool, tool, unavailable

HERE = Path(__file__).parent
_NATIVE = ROOT / "metal_decode/kernels/cpu/native"
_OPERATIONS = ("matmul", "attention", "gated_delta", "elementwise")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
# Each set's architecture, header and flags.
SETS = {
    "avx2": ("x86_64", "simd_avx2.h", _AVX2),
    "avx512": ("x86_64", "simd_avx512_emulated.h", _AVX2),
    "avx512_vnni": ("x86_64", "simd_avx512_emulated.h", (*_AVX2, "-DMD_EMULATES_VNNI")),
    "neon": ("aarch64", "simd_neon.h", ("-march=armv8.2-a+dotprod",)),
    "portable": ("aarch64", "simd_portable.h", ()),
}


def _folder():
    """Builds are kept between runs, for as long as their sources are unchanged."""
    sources = sorted(path for folder in (_NATIVE, HERE) for path in folder.iterdir() if path.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = ROOT / ".pytest_cache" / "isa" / digest[:12]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _compile(architecture, name, *arguments):
    output = _folder() / name
    with FileLock(f"{output}.lock"):
        if not output.exists():
            flags = ("-std=c++20", "-ffp-contract=off", "-Wno-psabi", "-pthread", f"-I{_NATIVE}", f"-I{HERE}")
            run_tool(f"{architecture}-linux-gnu-g++", *flags, *arguments, "-o", f"{output}.partial")
            Path(f"{output}.partial").rename(output)
    return output


def _build(name):
    architecture, header, flags = SETS[name]
    is_simde = "emulated" in header
    if is_simde and not Path("/usr/include/simde").exists():
        unavailable("emulating AVX-512 needs libsimde-dev")
    options = (
        "-O1" if is_simde or name == "portable" else "-O3",
        f"-DISA={name}",
        f'-DMD_SIMD_HEADER="{header}"',
        *flags,
    )
    kernels = _compile(architecture, f"{name}.o", *options, "-c", _NATIVE / "isa.cpp")
    included = (f"--include={_NATIVE / source}.cpp" for source in _OPERATIONS)
    rest = _compile(architecture, f"{architecture}.o", "-O2", *included, "-c", HERE / "driver.cpp")
    return _compile(architecture, name, "-static", f"-Wl,--defsym=tested_isa=_ZN2md{len(name)}{name}E", rest, kernels)


def run(name, *arguments, stdin=b"", qemu_cpu=None):
    """Run the driver, and return its output."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the instruction sets are emulated on x86-64 Linux")
    qemu_cpu = qemu_cpu or {"neon": "neoverse-n1", "portable": "cortex-a72"}.get(name)
    emulator = [tool("qemu-aarch64"), "-cpu", qemu_cpu] if qemu_cpu else []
    command = [*emulator, _build(name), *map(str, arguments)]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


if __name__ == "__main__":  # CI builds ahead, so that two test workers do not both wait for one compile.
    for each in SETS:
        _build(each)
