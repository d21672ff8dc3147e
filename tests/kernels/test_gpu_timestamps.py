"""Reading a command buffer's timestamps, against a C++ stand-in for libmlx and the Objective-C runtime."""

import ctypes
import platform
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

from metal_decode.kernels import gpu_timestamps
from tests.support import ROOT, run_tool

# MLX's own headers give the functions' names and the layout of their arguments. CommandEncoder's first members are as
# in mlx/backend/metal/device.h, which cannot be compiled without Apple's SDK.
STAND_IN = """
#include <cstdlib>
#include <cstring>
#include "mlx/stream.h"

struct Buffer { unsigned long status; int references = 1; double start, end; } buffers[9];

namespace mlx::core {
Stream default_stream(Device device) { return Stream(device.type == Device::gpu && device.index == 0 ? 7 : 0, device); }
namespace metal {
struct CommandEncoder { void* device; bool exiting; void* queue; Buffer* buffer = buffers; } encoder;
CommandEncoder& get_command_encoder(Stream stream) {
  if (stream.index != 7 || stream.device.type != Device::gpu) abort();
  return encoder;
}
}}

extern "C" {
void commit(double start, double end, unsigned long status) {
  Buffer* buffer = mlx::core::metal::encoder.buffer++;
  *buffer = {status, buffer->references - 1, start, end};
}
int references(int index) { return buffers[index].references; }
const char* sel_registerName(const char* name) { return strdup(name); }

struct InEitherRegister { unsigned long integer; double real; };  // On x86-64, these are rax and xmm0.
InEitherRegister objc_msgSend(Buffer* buffer, const char* message) {
  if (buffer->references < 1) abort();
  if (!strcmp(message, "retain")) buffer->references++;
  else if (!strcmp(message, "release")) buffer->references--;
  else if (!strcmp(message, "status")) return {buffer->status, 0};
  else if (!strcmp(message, "GPUStartTime")) return {0, buffer->start};
  else if (!strcmp(message, "GPUEndTime")) return {0, buffer->end};
  else if (strcmp(message, "waitUntilCompleted") || !buffer->status) abort();
  return {};
}
}
"""
COMPLETED, FAILED = 4, 5


@pytest.fixture
def libmlx(tmp_path, monkeypatch):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the stand-in is for Linux on x86-64")
    (tmp_path / "lib.cpp").write_text(STAND_IN)
    include, library = Path(mx.__file__).parent / "include", tmp_path / "lib.so"
    run_tool("g++", "-std=c++20", "-shared", "-fPIC", f"-I{include}", tmp_path / "lib.cpp", "-o", library)
    monkeypatch.setattr(gpu_timestamps, "_LIBMLX", library)
    monkeypatch.setattr(gpu_timestamps, "_LIBOBJC", str(library))
    loaded = ctypes.CDLL(str(library))
    loaded.commit.argtypes = ctypes.c_double, ctypes.c_double, ctypes.c_ulong
    return loaded


def test_a_step_gets_its_own_buffers_time_or_none(libmlx):
    timestamps = gpu_timestamps.GpuTimestamps()

    def gpu_ns(*buffer, evaluates_while_building=False):
        def run(built):
            if evaluates_while_building:
                libmlx.commit(1.0, 2.0, COMPLETED)
            built()
            libmlx.commit(*buffer)

        return timestamps.measure(run)[1]

    assert gpu_ns(1000.0, 1000.015625, COMPLETED) == 15_625_000
    assert gpu_ns(2000.0, 2000.5, COMPLETED) == 500_000_000
    assert gpu_ns(3000.0, 3000.5, FAILED) is None
    assert gpu_ns(0.0, 0.0, COMPLETED) is None
    assert gpu_ns(4000.0, 4000.5, COMPLETED, evaluates_while_building=True) is None
    assert [libmlx.references(index) for index in range(7)] == [0] * 6 + [1]


@pytest.fixture
def unavailable():
    return gpu_timestamps.unavailable.__wrapped__


def test_the_checked_version_is_the_pinned_one_and_any_other_is_refused(unavailable, monkeypatch):
    assert f'"mlx=={gpu_timestamps.MLX_VERSION}' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(mx, "__version__", "0.32.6")
    monkeypatch.setattr(subprocess, "run", lambda *given, **how: pytest.fail("the calls were tried"))
    assert "this is 0.32.6" in unavailable()


def test_a_crash_of_the_child_process_is_a_reason_and_not_the_end(unavailable, tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text("#!/bin/sh\nkill -SEGV $$\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    assert "failed (status -11)" in unavailable()


@pytest.mark.metal
def test_the_child_process_reads_the_timestamps_only_on_a_mac(unavailable):
    assert unavailable() is None if mx.metal.is_available() else "libmlx.dylib" in unavailable()
