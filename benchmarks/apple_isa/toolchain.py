"""Compiles Metal source to Apple M1 machine code: clang to SPIR-V, then Mesa's Asahi compiler on a no-op GPU driver.

The tools are Debian packages. They are unpacked into the cache folder, and nothing is installed on the machine.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

from metal_decode.errors import SetupError
from metal_decode.hub import cache
from tests.msl.compiler import bind_template

_HERE = Path(__file__).parent
_PACKAGES = ("mesa-opencl-icd/trixie-backports", "mesa-drm-shim/trixie-backports", "clang-19", "llvm-spirv-19")
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_OP_DECORATE, _FP_FAST_MATH_MODE, _SPIRV_HEADER_WORDS = 71, 40, 5


def _run(*command: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    words, environment = list(map(str, command)), os.environ | (env or {})
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=cwd, env=environment)
    if done.returncode:
        raise SetupError(f"{' '.join(words)} failed:\n{done.stdout[-4000:]}")
    return done.stdout


def set_up() -> Path:
    """Return the folder with the tools, after downloading them if this is the first run."""
    if (root := cache.directory() / "apple-isa").exists():
        return root
    if platform.machine() != "x86_64" or not shutil.which("apt-get") or not Path("/etc/debian_version").exists():
        raise SetupError("the compiler comes as Debian packages for x86-64; run this in a debian:12 container")
    print(f"Downloading Mesa and clang (110 MB) into {root} (560 MB).", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        unpacked = Path(folder, "unpacked")
        unpacked.mkdir()
        for package in _download(Path(folder)):
            _run("dpkg-deb", "-x", package, unpacked)
        # Mesa looks for libclc at an absolute path. Make that relative to the folder, from which Mesa is then run.
        rusticl = (unpacked / _LIBRARIES / "libRusticlOpenCL.so.1").resolve()
        rusticl.write_bytes(rusticl.read_bytes().replace(b"/usr/lib/clc/spirv", b"usr//lib/clc/spirv"))
        unpacked.rename(root)
    return root


def _download(state: Path) -> list[Path]:
    """Run apt with a state of its own, on the mirror that this machine already uses."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    targets = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
    if not (mirror := re.search(rf"^{release} (\S+)", targets, re.MULTILINE)):
        raise SetupError(f"apt has no source for {release}; add a Debian mirror to its sources")
    for folder in ("lists/partial", "archives/partial", "none"):
        (state / folder).mkdir(parents=True)
    state.chmod(0o755)
    (state / "status").touch()
    source = f"deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror[1]}"
    (state / "sources.list").write_text(f"{source} trixie main\n{source} trixie-backports main\n")
    folders = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Status": "status"}
    apt = ["apt-get", "-qq", *(f"-oDir::{k}={state / v}" for k, v in (folders | {"State": "", "Cache": ""}).items())]
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--no-install-recommends", "-y", *_PACKAGES)
    return list((state / "archives").glob("*.deb"))


def _as_opencl(source: str) -> str:
    """Turn MLX's kernel signature into OpenCL's. Scalars are passed by value, and attributes become local variables."""
    # The no-op driver cannot upload a constant table, so a codebook is read from a made-up address.
    source = re.sub(r"static constant (\w+) (\w+)\[\d+\] = .*", r"#define \2 ((const device \1*)0x10000)", source)
    before, parameters, body = re.split(
        r"\[\[kernel\]\] void \w+\(\n(.*?)\) \{\n", bind_template(source), flags=re.DOTALL
    )
    buffers = re.findall(r"(\S.*) \[\[buffer", re.sub(r"constant (\w+)&", r"\1", parameters))
    return f"#include <metal_stdlib>\n{before}ENTRY({', '.join(buffers)}) {{\nATTRIBUTES\n{body}"


def _allow_fma(spirv: Path) -> None:
    """Remove llvm-spirv's fast-math marks. They cannot say "may be fused", so Mesa would split every fma."""
    words = array("I", spirv.read_bytes())
    kept, at = words[:_SPIRV_HEADER_WORDS], _SPIRV_HEADER_WORDS
    while at < len(words):
        instruction = words[at : at + (words[at] >> 16)]
        if instruction[0] & 0xFFFF != _OP_DECORATE or instruction[2] != _FP_FAST_MATH_MODE:
            kept += instruction
        at += len(instruction)
    spirv.write_bytes(kept.tobytes())


def compile_kernel(root: Path, source: str) -> str:
    """Return Mesa's log, which has the machine code and its statistics. Like our kernels, it uses no fast math."""
    libraries = root / _LIBRARIES
    # The tools need the unpacked libc, which may be newer than the machine's.
    loader = libraries / "ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{root}/usr/lib/llvm-19/lib"
    with tempfile.TemporaryDirectory() as folder:
        text, bitcode, spirv = (Path(folder, f"kernel.{suffix}") for suffix in ("cl", "bc", "spv"))
        text.write_text(_as_opencl(source))
        _run(
            *(*loader, root / "usr/lib/llvm-19/bin/clang", "-cc1", "-triple", "spir64", "-x", "clcpp"),
            *("-cl-std=clc++2021", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_int64", "-Wno-unknown-attributes"),
            *("-O2", "-relaxed-aliasing", "-mllvm", "-inline-threshold=100000", "-mllvm", "-unroll-threshold=5000"),
            *(f"-I{_HERE / 'include'}", "-emit-llvm-bc", text, "-o", bitcode),
        )
        _run(*loader, root / "usr/bin/llvm-spirv-19", "--spirv-fp-contract=fast", bitcode, "-o", spirv)
        _allow_fma(spirv)
        settings = {
            "OCL_ICD_VENDORS": str(libraries / "libRusticlOpenCL.so.1"),
            "RUSTICL_ENABLE": "asahi",
            "RUSTICL_DEBUG": "no_variants",
            "MESA_SHADER_CACHE_DISABLE": "true",
            "AGX_MESA_DEBUG": "shaders,shaderdb",
        }
        python = sys.executable, "-I", "-u"  # Buffering would let Mesa's stderr cut into a line of its stdout.
        shim, driver = libraries / "libasahi_noop_drm_shim.so", _HERE / "opencl_driver.py"
        return _run(*loader, "--preload", shim, *python, driver, spirv, cwd=root, env=settings)
