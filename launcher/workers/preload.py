"""Imports modules once, and forks a worker for each request on stdin, which is a socket.

A request is a byte with four descriptors: the worker's stdin, stdout and stderr, and a link. The worker writes its pid
on the link, and then reads its command there.
"""

from __future__ import annotations

import sys

# Python put the working directory there, for -c. The script's own entry takes its place below.
HAS_OWN_PATH_ENTRY = sys.path[:1] == [""]
if HAS_OWN_PATH_ENTRY:
    del sys.path[0]

import array
import ctypes
import importlib.machinery
import json
import os
import runpy
import signal
import socket
import threading
import time
from types import ModuleType
from typing import NoReturn

# The other files come in a variable too. Python's warnings look past frames whose file has such a name.
PARTS = json.loads(os.environ.pop("GPULAUNCH_PRELOADER_PARTS"))
for part, source in PARTS["modules"]:
    sys.modules[part] = ModuleType(part)
    exec(compile(source, f"<gpulaunch importlib._bootstrap {part}>", "exec"), vars(sys.modules[part]))

from preload_guard import Guard
from preload_imports import Imports, Patches, assign
from preload_state import State
from preload_text import foresee_conflict

for part, _ in PARTS["modules"]:
    del sys.modules[part]

SET_PARENT_DEATH_SIGNAL = 1


def preload(modules: list[str]) -> tuple[Imports, State]:
    imports, patches, environment = Imports(PARTS["read_by_libraries"]), Patches(), dict(os.environ)
    state = State(imports, patches)
    imports.watch(patches, state.on_switch)
    try:
        for module in modules:
            __import__(module)
    finally:
        patches.undo(copies_in=imports.modules)
    imports.final_path = list(sys.path)
    imports.modules = {name: module for name, module in imports.modules.items() if name in sys.modules}
    for _, name, _ in imports.assignments:
        assign(name, environment.get(name))
    return imports, state


def obstacle_to_forking() -> str:
    with open("/proc/self/maps") as maps:
        driver = next((line.split()[-1] for line in maps if "/libcuda.so" in line), "")
    if driver and ctypes.CDLL(driver).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
        return "a module started CUDA"
    others = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
    return f"a module started the thread {others[0]}" if others else ""


def receive_descriptors(control: socket.socket) -> list[int]:
    descriptors = array.array("i")
    for _, _, content in control.recvmsg(1, socket.CMSG_LEN(4 * descriptors.itemsize))[1]:
        descriptors.frombytes(content)
    return list(descriptors)


def wait_for_request(control: socket.socket) -> list[int]:
    """Returns only in a new worker, which is a child of the agent's."""
    while descriptors := receive_descriptors(control):
        if (middle := os.fork()) == 0:
            if os.fork() != 0:
                os._exit(0)
            return descriptors
        os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def take_command(link: socket.socket, agent: int, first_environment: dict[str, str]) -> list[str]:
    while os.getppid() != agent:
        time.sleep(0.0002)
    ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    os.setsid()
    link.sendall(b"%10d" % os.getpid())
    with link, link.makefile("rb") as stream:
        fields = [os.fsdecode(field) for field in stream.read().split(b"\0")[:-1]]
    if not fields:
        os._exit(1)
    variables = fields[int(fields[0]) + 1 :]
    environment = dict(zip(variables[::2], variables[1::2]))
    for name in first_environment.keys() - environment.keys():
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in environment.items() if first_environment.get(name) != value})
    return fields[1 : int(fields[0]) + 1]


def run_script(path: str) -> None:
    path = os.path.join(os.getcwd(), path)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), main)


def run(command: list[str], guard: Guard) -> NoReturn:
    """As `python -u ...` would."""
    sys.orig_argv = command
    if order := os.environ.get("GPULAUNCH_WATCH_ORDER"):
        with open(os.path.join(os.path.dirname(order.split(":", 2)[2]), "sitecustomize.py")) as watch:
            exec(watch.read(), {"__name__": "_gpulaunch_watch"})
    guard.start()
    try:
        if command[2] == "-m":
            sys.argv[:] = ["-m", *command[4:]]
            runpy._run_module_as_main(command[3])  # type: ignore[attr-defined]
        else:
            sys.argv[:] = command[2:]
            run_script(command[2])
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    sys.exit()


def serve() -> NoReturn:
    control, agent, first_environment = socket.socket(fileno=os.dup(0)), os.getppid(), dict(os.environ)
    _, modules, *sys.argv[:] = sys.argv
    as_module = sys.argv[0] == "-m"
    if HAS_OWN_PATH_ENTRY:
        sys.path.insert(0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(sys.argv[0])))
    is_source = as_module or (os.path.isfile(sys.argv[0]) and not sys.argv[0].endswith((".pyc", ".pyz", ".zip")))
    imports, state = preload(modules.split(",") if is_source else [])
    printed = [os.pread(stream, os.fstat(stream).st_size, 0) for stream in (1, 2)]
    state.conclude(sys.argv[0])
    problem = obstacle_to_forking() if is_source else f"{sys.argv[0]} is not a Python source file"
    problem = problem or imports.problem or foresee_conflict(imports, modules.split(","), sys.argv)
    variables = sorted({name for module in imports.modules.values() for name in module.variables})
    control.sendall(json.dumps({"variables": variables, "problem": problem}).encode() + b"\n")

    *streams, link = wait_for_request(control)
    control.close()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    command = take_command(socket.socket(fileno=link), agent, first_environment)
    for number, words in enumerate(printed, 1):
        os.write(number, words)
    state.renew()
    run(command, Guard(imports, state.seedings))


serve()
