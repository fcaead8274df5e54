"""Has the imports made, tells the agent how they went, and forks its workers."""

from __future__ import annotations

import array
import faulthandler
import gc
import json
import os
import signal
import socket
import sys
from typing import NoReturn

from preload_guard import Listed
from preload_steps import Steps
from preload_worker import begin, run, show_to_ps, take_command, take_streams

# The agent asks where a slow import is. Unlike most signals, this one is harmless when it comes too late.
ASKS_FOR_STACK = signal.SIGURG


def tell(control: socket.socket, **answer: object) -> None:
    control.sendall(b"\n" + json.dumps(answer).encode() + b"\n")


def wait_for_request(method: Steps | Listed, control: socket.socket) -> list[int]:
    """Returns only in a new worker, which is a child of the agent's."""
    imports, descriptors = method.imports, array.array("i")
    variables = sorted({name for module in imports.modules.values() for name in module.variables})
    tell(control, variables=variables, problem=imports.problem, summary=method.summary())
    while True:
        method.state.reap_own_children()
        byte, attached, _, _ = control.recvmsg(1, socket.CMSG_LEN(4 * descriptors.itemsize))
        if not byte:
            os._exit(0)
        if not attached:
            tell(control, variables=variables, staleness=method.staleness())
            continue
        descriptors = array.array("i", attached[0][2])
        if (middle := os.fork()) == 0:
            if os.fork() != 0:
                os._exit(0)
            return list(descriptors)
        os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)


class Server:
    def __init__(self, method: Steps | Listed) -> None:
        self.method, self.control, self.agent = method, socket.socket(fileno=os.dup(0)), os.getppid()
        self.environment, self.thresholds = dict(os.environ), gc.get_threshold()
        self.command: list[str] = []

    def serve(self) -> NoReturn:
        # Packages look for this to tell a script from a prompt.
        sys.modules["__main__"].__file__ = os.path.abspath(sys.argv[0])
        faulthandler.register(ASKS_FOR_STACK, self.control, all_threads=False)
        # Imports make much that lives for good, and little garbage.
        gc.set_threshold(0)
        self.method.serve(self.fork_workers)
        run(self.command)

    def fork_workers(self) -> None:
        """Returns only in a worker."""
        faulthandler.unregister(ASKS_FOR_STACK)
        # That makes it all old, so that a worker's first collection does not copy every page.
        gc.freeze()
        gc.unfreeze()
        if gc.get_threshold()[0] == 0:
            gc.set_threshold(*self.thresholds)
        printed = [os.pread(stream, os.fstat(stream).st_size, 0) for stream in (1, 2)]
        *streams, link = wait_for_request(self.method, self.control)

        self.control.close()
        take_streams(streams)
        self.command, environment = take_command(socket.socket(fileno=link), self.agent)
        for name in self.environment.keys() - environment.keys():
            os.environ.pop(name, None)
        changed = {name: value for name, value in environment.items() if self.environment.get(name) != value}
        os.environ.update(changed)
        show_to_ps(self.command, changed)
        for number, words in enumerate(printed, 1):
            os.write(number, words)
        self.method.state.renew()
        begin(self.command)
