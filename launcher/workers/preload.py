"""Imports modules once, and forks a worker for each request on stdin, which is a socket.

A request is a byte with four descriptors: the worker's stdin, stdout and stderr, and a link. The worker writes its pid
on the link, and then reads its command there. A byte without descriptors asks whether the imports still hold.
"""

from __future__ import annotations

import sys

# Python put the working directory there, for -c. The script's own entry takes its place, but not for our imports.
HAS_OWN_PATH_ENTRY = sys.path[:1] == [""]
if HAS_OWN_PATH_ENTRY:
    del sys.path[0]
LOADED_AT_START = set(sys.modules)

import json
import os
from types import ModuleType

GIVEN = json.loads(os.environ.pop("GPULAUNCH_PRELOADER_PARTS"))
del sys.argv[0]
OWN_PATH = list(sys.path)
SCRIPT_DIRECTORY = os.getcwd() if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0]))
SCRIPT_PATH = [SCRIPT_DIRECTORY] * HAS_OWN_PATH_ENTRY + OWN_PATH


def load(parts: list[list[str]]) -> None:
    """The other files come in a variable too. Python's warnings look past frames whose file has such a name."""
    sys.path[:] = OWN_PATH
    for name, source in parts:
        sys.modules[name] = ModuleType(name)
        exec(compile(source, f"<gpulaunch importlib._bootstrap {name}>", "exec"), vars(sys.modules[name]))
    sys.path[:] = SCRIPT_PATH


# A script with nothing to preload does not wait for the rest.
load(GIVEN["parts"][:1])
from preload_plan import Plan

PLAN = None if GIVEN["modules"] else Plan(GIVEN["python"], LOADED_AT_START)
if PLAN and not PLAN.steps:
    os.write(0, json.dumps({"problem": PLAN.ending}).encode() + b"\n")
    os._exit(0)

load(GIVEN["parts"][1:])
from preload_guard import Listed
from preload_server import Server
from preload_steps import Steps

for part, _ in GIVEN["parts"]:
    del sys.modules[part]

Server(Steps(GIVEN, PLAN) if PLAN else Listed(GIVEN)).serve()
