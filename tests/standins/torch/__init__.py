"""As much of torch as an all-reduce takes, over the stand-in libcuda and NCCL. It notes each import of it."""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

from . import version

os.environ["STANDIN_IN_TORCH"] = "1"
with open(Path(os.environ["STANDIN_DIRECTORY"], "torch-imports"), "a") as imports:
    imports.write("x")

int32 = "int32"
KEPT_ELEMENTS = 251


class Tensor:
    """Only its first elements."""

    def __init__(self, values):
        self.values = list(values)

    def __add__(self, number):
        return Tensor(value + number for value in self.values)

    def __mul__(self, number):
        return Tensor(value * number for value in self.values)

    def __mod__(self, number):
        return Tensor(value % number for value in self.values)

    def __ne__(self, other):
        return Tensor(a != b for a, b in zip(self.values, other.values, strict=True))

    def __getitem__(self, place):
        return self.values[place]

    def sum(self):
        return sum(self.values)


def arange(count, **_):
    return Tensor(range(min(count, KEPT_ELEMENTS)))


def device(_kind, index=0):
    return index


def call_driver(function, *arguments):
    if error := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"CUDA driver error {error}")


def ask_driver(function, *arguments):
    answer = ctypes.c_int()
    call_driver(function, ctypes.byref(answer), *arguments)
    return answer.value


def device_count():
    try:
        call_driver("cuInit", 0)
    except (OSError, RuntimeError):
        return 0
    return ask_driver("cuDeviceGetCount")


def set_device(index):
    call_driver("cuInit", 0)
    if ask_driver("cuDriverGetVersion") // 1000 < int(version.cuda.split(".")[0]):
        raise RuntimeError("The NVIDIA driver on your system is too old")
    call_driver("cuDevicePrimaryCtxRetain", None, ask_driver("cuDeviceGet", index))


cuda = SimpleNamespace(is_available=lambda: device_count() > 0, device_count=device_count, set_device=set_device)
