"""The default process group over the stand-in NCCL. Its store is a directory."""

import ctypes
import os
import time
from pathlib import Path

NCCL = ctypes.CDLL(Path(__file__).parents[1] / "nvidia/nccl/lib/libnccl.so.2")
COMMUNICATOR = ctypes.c_void_p()


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


class TCPStore:
    timeout = None

    def __init__(self, _host, port, *_, **__):
        self.directory = Path(os.environ["STANDIN_DIRECTORY"], f"store-{port}")
        self.directory.mkdir(exist_ok=True)

    def set_timeout(self, timeout):
        self.timeout = timeout

    def set(self, key, value):
        draft = self.directory / str(os.getpid())
        draft.write_text(value)
        draft.rename(self.directory / key)

    def get(self, key):
        self.wait([key])
        return (self.directory / key).read_text()

    def add(self, key, amount):
        with open(self.directory / key, "ab", buffering=0) as counter:
            counter.write(b"x" * amount)
            return counter.tell()

    def wait(self, keys):
        while not all((self.directory / key).exists() for key in keys):
            time.sleep(0.005)


def is_available():
    return True


is_nccl_available = is_available


def call(function, *arguments):
    if error := getattr(NCCL, function)(*arguments):
        raise RuntimeError(f"NCCL error {error} in {function}")


def init_process_group(_backend, store=None, rank=None, world_size=None, **_):
    if store is None:
        store = TCPStore("", os.environ["MASTER_PORT"])
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank == 0:
        unique = UniqueId()
        call("ncclGetUniqueId", ctypes.byref(unique))
        store.set("id", unique.internal.decode())
    call("ncclCommInitRank", ctypes.byref(COMMUNICATOR), world_size, UniqueId(store.get("id").encode()), rank)
    if rank == 0:
        (store.directory / "id").unlink()


def all_reduce(tensor):
    words = (ctypes.c_uint32 * len(tensor.values))(*tensor.values)
    call("ncclAllReduce", words, words, ctypes.c_size_t(len(words)), 0, 0, COMMUNICATOR, None)
    tensor.values = list(words)
