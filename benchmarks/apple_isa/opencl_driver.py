"""A script that hands a SPIR-V file to Mesa's OpenCL driver, which prints the machine code that it compiles."""

import ctypes
import sys
from pathlib import Path

_ANY_DEVICE, _BUILD_LOG = 0xFFFFFFFF, 0x1183


def main(spirv: bytes) -> None:
    opencl, status = ctypes.CDLL("libOpenCL.so.1"), ctypes.c_int()

    def create(name: str, *arguments: object) -> ctypes.c_void_p:
        function = getattr(opencl, name)
        function.restype = ctypes.c_void_p
        created = function(*arguments, ctypes.byref(status))
        if status.value:
            sys.exit(f"{name} failed with status {status.value}")
        return ctypes.c_void_p(created)

    platform, device = ctypes.c_void_p(), ctypes.c_void_p()
    opencl.clGetPlatformIDs(1, ctypes.byref(platform), None)
    if opencl.clGetDeviceIDs(platform, ctypes.c_uint64(_ANY_DEVICE), 1, ctypes.byref(device), None):
        sys.exit("Mesa found no Apple GPU behind its no-op driver")
    context = create("clCreateContext", None, 1, ctypes.byref(device), None, None)
    program = create("clCreateProgramWithIL", context, spirv, ctypes.c_size_t(len(spirv)))
    if opencl.clBuildProgram(program, 1, ctypes.byref(device), b"", None, None):
        log = ctypes.create_string_buffer(1 << 16)
        opencl.clGetProgramBuildInfo(program, device, _BUILD_LOG, ctypes.c_size_t(len(log)), log, None)
        sys.exit(log.value.decode())
    create("clCreateKernel", program, b"entry")


if __name__ == "__main__":
    main(Path(sys.argv[1]).read_bytes())
