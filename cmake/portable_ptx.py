"""Compiles the kernels to PTX for sm_70 with CUDA 12.0's NVRTC, which every driver from R525 accepts.

Arguments: the NVRTC library, the source, the include directory and the output. PyPI has no nvcc of that age.
"""

import ctypes
import sys
from pathlib import Path


def compile_to_ptx(library: Path, source: Path, include: str) -> bytes:
    # NVRTC opens this one by name.
    ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(library))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.value

    options = [b"-arch=compute_70", b"-std=c++17", b"-I" + include.encode()]
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)) != 0:
        sys.exit(fetch("ProgramLog").decode())
    return fetch("PTX")


if __name__ == "__main__":
    Path(sys.argv[4]).write_bytes(compile_to_ptx(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]))
