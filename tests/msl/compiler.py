"""From the Metal source that MLX generates to a sanitized shared library, refusing what a Mac would refuse."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
CLANG = os.environ.get("METAL_DECODE_CLANG") or shutil.which("clang++-19")

_THREADGROUP_BYTES, _BUFFERS = 32 << 10, 31
_SANITIZE = ["-fsanitize=address,alignment,array-bounds", "-fno-sanitize-recover=all"]
# Where each attribute lies in runner.cpp's Ids.
ATTRIBUTES = {
    "threadgroup_position_in_grid": 0,
    "thread_position_in_threadgroup": 3,
    "thread_position_in_grid": 6,
    "threadgroups_per_grid": 9,
    "simdgroup_index_in_threadgroup": 12,
    "thread_index_in_simdgroup": 13,
}
# These compile as OpenCL and not as Metal.
_LINTS = {
    "long long": r"\blong\s+long\b",
    "an OpenCL swizzle": r"\.(s[0-9a-fA-F]+|lo|hi|even|odd)\b",
    "an OpenCL vector literal": r"\(\s*[a-z]+[234]\s*\)\s*\([^()]*,",
    "a derived class": r"\b(struct|class)\b[^;{()]*[^:]:[^:]",
    "this keyword": r"\b(union|virtual|noexcept|register|new|delete|try|throw|typeid|dynamic_cast|thread_local)\b",
    "this name": r"\b(vertex|fragment|ray_data|object_data|threadgroup_imageblock|quad|complex|imaginary|restrict)\b",
    "a lambda": r"\[[&=]?\]\s*[({]",
}
_linted = set()


class Fault(Exception):
    """The kernel would not compile, or would misbehave, on a GPU."""


def _run(*command):
    finished = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if finished.returncode:
        raise Fault(finished.stderr)
    return finished.stdout


def _opencl(*options, extensions=""):
    return _run(
        *(CLANG, "-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", f"-I{HERE / 'include'}"),
        *("-Xclang", f"-cl-ext=-all,+cl_khr_fp16,+__opencl_c_int64{extensions}"),
        *("-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-unknown-attributes", "-Wno-pass-failed"),
        *("-Werror=unused-value", *options),
    )


@cache
def _cache_folder():
    """Compiled kernels are kept between runs, for as long as the emulator itself is unchanged."""
    emulator = b"".join(
        path.read_bytes() for path in (Path(__file__), HERE / "runner.cpp", HERE / "include/metal_stdlib")
    )
    folder = HERE.parent.parent / ".pytest_cache" / "msl" / hashlib.sha256(emulator + CLANG.encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def runner():
    """The program that loads any kernel. It has the sanitizers' runtime, but its own code is not instrumented."""
    if not (path := _cache_folder() / "runner").exists():
        with tempfile.TemporaryDirectory(dir=_cache_folder()) as scratch:
            compiled, linked = Path(scratch, "runner.o"), Path(scratch, "runner")
            warnings = ("-Wall", "-Werror", "-U_FORTIFY_SOURCE")
            _run(CLANG, "-std=c++20", "-O2", *warnings, "-c", HERE / "runner.cpp", "-o", compiled)
            runtime = ("-rtlib=compiler-rt", "-unwindlib=libgcc", "-static-libstdc++")
            _run(CLANG, *_SANITIZE, *runtime, "-rdynamic", compiled, "-lm", "-o", linked)
            linked.replace(path)  # Tests run in parallel.
    return path


def bind_template(source):
    """An OpenCL kernel cannot be a template, and only a kernel may own threadgroup memory: bind the values first."""
    if not (instance := re.search(r"\ntemplate \[\[host_name.*<(.*)>;\n$", source)):
        return source
    head = re.search(r"template <([^\n]*)>\n(?=\[\[kernel\]\] void)", source)
    bindings = [
        f"using {parameter.split()[1]} = {value};"
        if parameter.startswith("typename")
        else f"constexpr constant {parameter} = {value};"
        for parameter, value in zip(head[1].split(", "), instance[1].split(", "), strict=True)
    ]
    body = source[head.end() : instance.start()]
    return f"{source[: head.start()]}namespace bound {{ {' '.join(bindings)}\n{body}}}\nusing namespace bound;\n"


def _as_opencl(name, source):
    source = bind_template(source)
    signature = source.split(f"void {name}(")[1].split(") {\n")[0]
    arguments = []
    for kind, attribute, index in re.findall(r"  (.+) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]", signature):
        if attribute == "buffer":
            if int(index) >= _BUFFERS:
                raise Fault(f"more than {_BUFFERS} buffers")
            arguments.append(f"*({kind[:-1]}*)buffers[{index}]" if kind.endswith("&") else f"({kind})buffers[{index}]")
        else:
            at = ATTRIBUTES[attribute]
            arguments.append(f"uint3(ids[{at}], ids[{at + 1}], ids[{at + 2}])" if kind == "uint3" else f"ids[{at}]")
    entry = f'extern "C" void entry(thread ulong* buffers, thread uint* ids) {{ {name}({", ".join(arguments)}); }}'
    return f"#include <metal_stdlib>\n{source.replace('[[kernel]] void', '__kernel void')}\n{entry}\n"


def _code_of(source):
    return re.sub(r'//.*|"[^"\n]*"', "", source)


def _lint(source, path):
    code = _code_of(source)
    for what, pattern in _LINTS.items():
        if match := re.search(pattern, code):
            raise Fault(f"Metal does not allow {what}: {match[0]}")
    # OpenCL takes a pointer with no address space as private. With a generic address space, the AST shows it.
    # The AST holds every template, so one dump serves all the template values of a kernel.
    if (template := re.sub(r"custom_kernel_\w+|\ntemplate \[\[host_name.*", "", source)) not in _linted:
        tree = _opencl("-fsyntax-only", "-Xclang", "-ast-dump", path, extensions=",+__opencl_c_generic_address_space")
        if match := re.search(r"(?:Var|Field)Decl .* [A-Za-z_]\w* '[^']*__generic[^']*[*&].*", tree):
            raise Fault(f"a pointer or reference has no address space: {match[0]}")
        _linted.add(template)
    if re.search(r"\bthreadgroup\s", code):
        _opencl("-O0", "-c", path, "-o", path.with_suffix(".plain.o"))
        sizes = re.findall(r"^\.bss\S*\s+(\d+)", _run("size", "-A", path.with_suffix(".plain.o")), re.MULTILINE)
        if (used := sum(map(int, sizes))) > _THREADGROUP_BYTES:
            raise Fault(f"{used} bytes of threadgroup memory; Metal allows {_THREADGROUP_BYTES}")


@cache
def build(name, source, counting=False):
    """A kernel that is built for `counting` is not optimised, so that it makes every load that its source makes."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    library = _cache_folder() / (f"{digest}-counting.so" if counting else f"{digest}.so")
    if library.exists():
        return library
    with tempfile.TemporaryDirectory(dir=_cache_folder()) as scratch:
        path, compiled, linked = (Path(scratch, file) for file in ("kernel.cl", "kernel.o", "kernel.so"))
        # Unrolling changes no result here, and doubles the time to compile.
        path.write_text(_as_opencl(name, source).replace("loop unroll(full)", "loop unroll(disable)"))
        options = (
            ("-O0", "-fsanitize-coverage=func,inline-8bit-counters,trace-loads") if counting else ("-O1", *_SANITIZE)
        )
        one_bss = "-fno-sanitize-address-globals-dead-stripping"
        _opencl(*options, "-gline-tables-only", one_bss, "-c", path, "-o", compiled)
        _lint(source, path)
        # Threadgroup memory is the library's .bss, which the runner poisons for each threadgroup.
        bounds = ("--defsym=tgmem_start=ADDR(.bss)", "--defsym=tgmem_end=ADDR(.bss)+SIZEOF(.bss)")
        _run(
            "ld",
            "-shared",
            *(bounds if re.search(r"\bthreadgroup\s", _code_of(source)) else ()),
            compiled,
            "-o",
            linked,
        )
        linked.replace(library)
    return library
