"""Runs a function or a command as a job, and returns its results."""

from __future__ import annotations

import functools
import inspect
import json
import linecache
import os
import pickle
import re
import signal
import sys
import tempfile
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Union

from gpulaunch import _files
from gpulaunch._config import STOP_SIGNALS, LaunchConfig, flags_of, to_flags
from gpulaunch._errors import error_from
from gpulaunch._program import run_program, with_this_python

Result = TypeVar("Result")
if TYPE_CHECKING:
    Entrypoint = Union[Callable[..., Any], str, os.PathLike[str]]
USAGE_STATUS = 2


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _source_of(function: Callable[..., Any]) -> str:
    """Its file's or its cell's, in which the checks look for NCCL's variables and for Gloo."""
    try:
        return textwrap.dedent("".join(inspect.findsource(inspect.unwrap(_unwrapped(function)))[0]))
    except (OSError, TypeError):
        return ""


def _write_call(directory: Path, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    # A notebook's cells are in no file, and a traceback would show none of their lines.
    cells = {name: entry for name, entry in linecache.cache.copy().items() if len(entry) > 1 and entry[1] is None}
    (directory / _files.CONTEXT).write_bytes(pickle.dumps((sys.path, sys.argv, cells)))
    (directory / _files.CALL).write_bytes(_files.pickled((function, arguments), "the function, with its arguments,"))
    (directory / _files.SOURCE).write_text(_source_of(function), "utf-8", "replace")


def _command_words(program: str, arguments: list[str]) -> list[str]:
    # gpulaunch can preload and watch more of a script than of a program that happens to be Python.
    if re.fullmatch(r"python[\d.]*", os.path.basename(program)) and (rest := arguments[arguments[:1] == ["-u"] :]):
        return ["--", program, *rest]
    is_script = program.endswith(".py") and not os.access(program, os.X_OK)
    return ["--", program, *arguments] if is_script else ["--no-python", "--", program, *arguments]


def _name_of(entrypoint: Entrypoint, arguments: Sequence[Any]) -> str:
    if callable(entrypoint):
        return getattr(_unwrapped(entrypoint), "__name__", type(entrypoint).__name__)
    if os.fspath(entrypoint) != sys.executable:
        return os.fspath(entrypoint)
    return next((str(word) for word in arguments if not str(word).startswith("-")), "")


def _read_results(directory: Path, name: str, status: int, is_function: bool) -> dict[int, Any]:
    outcome_file, error_file = directory / _files.OUTCOME, directory / _files.ERROR
    if not outcome_file.exists():
        cause = error_file.read_text("utf-8", "replace").strip() if error_file.exists() else ""
        if status == USAGE_STATUS and cause:
            raise ValueError(cause)
        raise error_from(name, status, cause or f"gpulaunch ended with status {status}, and left no report", None)
    outcome = json.loads(outcome_file.read_bytes())
    if status != 0:
        raise error_from(name, status, outcome["cause"], outcome["failure"])
    ranks = range(outcome["first_rank"], outcome["first_rank"] + outcome["ranks"])
    if not is_function:
        return dict.fromkeys(ranks)
    files = {rank: _files.result_file(directory, outcome["attempt"], rank) for rank in ranks}
    for rank, file in files.items():
        if not file.exists():
            raise error_from(name, 1, f"rank {rank} ended with status 0, and no result came from it", {"rank": rank})
    return {rank: pickle.loads(file.read_bytes()) for rank, file in files.items()}


def _launch(
    flags: list[str],
    entrypoint: Entrypoint,
    arguments: Sequence[Any],
    variables: Mapping[str, str],
    signal_names: str,
    parent: str | None = None,
) -> dict[int, Any]:
    name = _name_of(entrypoint, arguments)
    names = signal_names.upper().replace(" ", "").split(",")
    signals = [number for number in signal.Signals if number.name in {*names, "SIGINT"} - {"SIGKILL", "SIGSTOP"}]
    with tempfile.TemporaryDirectory(prefix=".gpulaunch-call-", dir=parent) as directory:
        if callable(entrypoint):
            _write_call(Path(directory), entrypoint, arguments)
            words = ["--preload=off", *flags, "--module", "--", "gpulaunch._worker", name]
        else:
            words = [*flags, *_command_words(os.fspath(entrypoint), [str(word) for word in arguments])]
        ours = {_files.DIRECTORY_VARIABLE: os.path.abspath(directory), _files.CALLER_VARIABLE: str(os.getpid())}
        status, received = run_program(words, with_this_python({**variables, **ours}), signals)
        if not received:
            return _read_results(Path(directory), name, status, callable(entrypoint))
    # Now that nothing is left, it does what it would have done: Ctrl-C raises KeyboardInterrupt.
    signal.raise_signal(received[0])
    raise error_from(name, status, f"the job was stopped by {signal.Signals(received[0]).name}", None)


def launch_agent(config: LaunchConfig, entrypoint: Entrypoint, args: Sequence[Any]) -> dict[int, Any]:
    """Runs this process's node of a job. Returns the results of that node's workers by rank: None for a command."""
    # torchrun's variables would fill in what the config leaves open.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    return _launch(flags_of(config), entrypoint, args, variables, getattr(config, "signals_to_handle", STOP_SIGNALS))


class elastic_launch:
    """In place of torch's: elastic_launch(config, function)(*args), or elastic_launch(config, "program")(*args)."""

    def __init__(self, config: LaunchConfig, entrypoint: Entrypoint) -> None:
        self._config, self._entrypoint = config, entrypoint

    def __call__(self, *args: Any) -> dict[int, Any]:
        return launch_agent(self._config, self._entrypoint, args)


def run(
    function: Callable[..., Result],
    /,
    *args: Any,
    nodes: int | str | None = None,
    hosts: str | Sequence[str] | None = None,
    **flags: object,
) -> dict[int, Result]:
    """Calls function(*args) in a worker for each GPU, and returns the results by rank.

    Any other keyword is a flag of gpulaunch's: nproc_per_node=2, max_restarts=3, strict=True.
    Raises ChildFailedError when the job fails, and ValueError for a bad flag.
    """
    if not callable(function):
        raise TypeError(f"gpulaunch.run takes a function, and {function!r} is none")
    if hosts is not None and not hosts:
        raise ValueError("hosts is empty")
    over_ssh = bool(hosts or flags.get("hostfile"))
    if nodes is None and not over_ssh and "nnodes" not in flags:
        nodes = 1
    # srun may start the nodes, and each has a temporary directory of its own.
    parent = "." if "SLURM_JOB_ID" in os.environ and not over_ssh and os.access(".", os.W_OK) else None
    words = to_flags({"nodes": nodes, "hosts": hosts, **flags})
    return _launch(words, function, args, os.environ, str(flags.get("signals_to_handle") or STOP_SIGNALS), parent)
