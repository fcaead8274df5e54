"""Finds the gpulaunch program, and runs it to its end."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import selectors
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def find_program() -> str:
    """The one that was installed with this package, or else the PATH's."""
    package = Path(__file__).parent
    # pip puts it in PREFIX/bin, beside PREFIX/lib/pythonX.Y/site-packages. With --target, bin is beside the package.
    for prefix in (package.parent, *list(package.parents)[3:4]):
        if shutil.which(program := str(prefix / "bin" / "gpulaunch")):
            return program
    if on_path := shutil.which("gpulaunch"):
        return on_path
    raise FileNotFoundError("the gpulaunch program is neither beside this package nor on the PATH")


def with_this_python(variables: Mapping[str, str]) -> dict[str, str]:
    return {**variables, "PYTHON_EXEC": variables.get("PYTHON_EXEC") or sys.executable}


class _Relay:
    """In a notebook, sys.stdout and sys.stderr are not the process's own, and the job's output is copied to them."""

    def __init__(self, pipes: Iterable[tuple[Any, Any]]) -> None:
        self._selector = selectors.DefaultSelector()
        for pipe, stream in pipes:
            if pipe:
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                self._selector.register(pipe, selectors.EVENT_READ, (stream, decoder))

    def copy(self) -> None:
        while self._selector.get_map():
            for key, _ in self._selector.select():
                stream, decoder = key.data
                if not (chunk := os.read(key.fd, io.DEFAULT_BUFFER_SIZE * 8)):
                    self._selector.unregister(key.fileobj)
                stream.write(decoder.decode(chunk, final=not chunk))
                stream.flush()


@contextlib.contextmanager
def _passing_on(numbers: Iterable[int], job: subprocess.Popen[bytes], received: list[int]) -> Iterator[None]:
    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        job.send_signal(number)

    with contextlib.ExitStack() as restorers:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                restorers.callback(signal.signal, number, signal.signal(number, pass_on))
        yield


def run_program(words: list[str], variables: Mapping[str, str], signals: Iterable[int]) -> tuple[int, list[int]]:
    """Its exit status, and the signals that were passed on to it. However this ends, the job has ended."""
    streams = [(sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__)]
    for stream, _ in streams:
        if stream:
            stream.flush()
    out, err = (subprocess.PIPE if stream and stream is not own else None for stream, own in streams)
    received: list[int] = []
    # In a session of its own, it gets Ctrl-C once, from us. Twice would kill the workers.
    with subprocess.Popen(
        [find_program(), *words], env=variables, stdout=out, stderr=err, start_new_session=True
    ) as job:
        try:
            with _passing_on(signals, job, received):
                _Relay([(job.stdout, sys.stdout), (job.stderr, sys.stderr)]).copy()
                job.wait()
        finally:
            if job.poll() is None:
                job.terminate()
                job.communicate()
    return job.returncode if job.returncode >= 0 else 128 - job.returncode, received
