"""Makes a forked process into a worker that runs its script as `python -u` would."""

from __future__ import annotations

import ctypes
import importlib.machinery
import os
import runpy
import signal
import socket
import sys
import time
from typing import Any, NoReturn

SET_PARENT_DEATH_SIGNAL = 1
# In /proc/self/stat, after the name: where the arguments start and end, and then the variables.
ARGUMENTS_FIELD = 45


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def take_streams(descriptors: list[int]) -> None:
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # Python remembers whether each could seek. The objects stay, since loggers hold them.
    streams: list[Any] = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    for number, stream in enumerate(streams):
        file: Any = open(number, "wb" if number else "rb", 0 if number else -1, closefd=False)  # noqa: SIM115
        getattr(file, "raw", file).name = stream.name
        stream.__init__(file, stream.encoding, stream.errors, "\n", stream.line_buffering, stream.write_through)


def take_command(link: socket.socket, agent: int) -> tuple[list[str], dict[str, str]]:
    while os.getppid() != agent:
        time.sleep(0.0002)
    die_with_parent()
    os.setsid()
    link.sendall(b"%10d" % os.getpid())
    with link, link.makefile("rb") as stream:
        fields = [os.fsdecode(field) for field in stream.read().split(b"\0")[:-1]]
    if not fields:
        os._exit(1)
    variables = fields[int(fields[0]) + 1 :]
    return fields[1 : int(fields[0]) + 1], dict(zip(variables[::2], variables[1::2]))


def show_to_ps(command: list[str], new_variables: dict[str, str]) -> None:
    """Writes over the preloader's arguments, and over its source among the variables. Python ignores such an -X."""
    with open("/proc/self/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
    first, last, first_variable, last_variable = map(int, fields[ARGUMENTS_FIELD : ARGUMENTS_FIELD + 4])

    def write(address: int, room: int, words: list[str]) -> None:
        ctypes.memmove(address, os.fsencode("\0".join(words))[: room - 1].ljust(room, b"\0"), room)

    # A sandbox's kernel may not say.
    if first:
        write(first, last - first, [*command[:2], "-X", f"rank={os.environ['RANK']}", *command[2:]])
        variables = b"\0" + ctypes.string_at(first_variable, last_variable - first_variable)
        entries = [f"{name}={value}" for name, value in new_variables.items()]
        for name, words in ((b"\0GPULAUNCH_PRELOADER=", []), (b"\0GPULAUNCH_PRELOADER_PARTS=", entries)):
            if (start := variables.find(name)) >= 0:
                write(first_variable + start, variables.index(b"\0", start + 1) - start, words)


def run_script(path: str) -> None:
    path = os.path.join(os.getcwd(), path)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), main)


def begin(command: list[str]) -> None:
    sys.orig_argv = command
    sys.argv[:] = ["-m", *command[4:]] if command[2] == "-m" else command[2:]
    if order := os.environ.get("GPULAUNCH_WATCH_ORDER"):
        with open(os.path.join(os.path.dirname(order.split(":", 2)[2]), "sitecustomize.py")) as watch:
            exec(watch.read(), {"__name__": "_gpulaunch_watch"})


def run(command: list[str]) -> NoReturn:
    try:
        if command[2] == "-m":
            runpy._run_module_as_main(command[3])  # type: ignore[attr-defined]
        else:
            run_script(command[2])
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        # Exit handlers look there to tell a failure from an ordinary end.
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(frames), frames
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        sys.excepthook(type(error), error, frames)
        sys.exit(1)
    sys.exit()
