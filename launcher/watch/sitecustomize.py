"""Lets gpulaunch see whether a worker starts collectives, and ask it where it is. Only under --hang-timeout."""

import contextlib
import faulthandler
import importlib
import os
import pickle
import signal
import sys
import threading
import time


def leave_note(path: str, content: object) -> None:
    with open(path + ".partial", "w") as note:
        note.write(str(content))
    os.replace(path + ".partial", path)


def collectives_started() -> int:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    count = 0
    for group in list(getattr(getattr(c10d, "_world", None), "pg_map", ())):
        with contextlib.suppress(Exception):
            count += group._get_sequence_number_for_group()
    return count


def save_flight_recorder() -> str:
    """Beside the worker's error file. Returns its last entry."""
    recorder = sys.modules.get("torch._C._distributed_c10d")
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        with contextlib.suppress(Exception):
            # To name frames, torch imports its compiler, which takes seconds.
            dump = getattr(recorder, name)(includeStackTraces=False)
            last = pickle.loads(dump)["entries"][-1]
            if directory := os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")):
                with open(f"{directory}/flight_recorder_{os.environ['RANK']}", "wb") as out:
                    out.write(dump)
            return f"{last['profiling_name']} number {last['collective_seq_id']}"
    return ""


def keep_watch(stem: str) -> None:
    told = 0
    while not os.path.exists(stem + ".asked"):
        if (count := collectives_started()) != told:
            with contextlib.suppress(OSError):
                leave_note(stem + ".count", told := count)
        time.sleep(0.5)
    leave_note(stem + ".last", save_flight_recorder())


def watch() -> None:
    if stem := os.environ.pop("GPULAUNCH_WATCH", ""):
        # The handler needs no GIL, so it answers from inside any call.
        faulthandler.register(signal.SIGRTMAX - 3, os.open(stem + ".stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
        leave_note(stem + ".pid", os.getpid())
        threading.Thread(target=keep_watch, args=(stem,), name="gpulaunch", daemon=True).start()


def step_aside() -> None:
    """Leaves no trace for the script or its children, and runs the sitecustomize that this one hides."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if others := [entry for entry in os.environ.pop("PYTHONPATH", "").split(":") if entry != here]:
        os.environ["PYTHONPATH"] = ":".join(others)
    sys.modules["_gpulaunch_watch"] = ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


watch()
# A preloaded worker runs this file by itself.
if __name__ == "sitecustomize":
    step_aside()
