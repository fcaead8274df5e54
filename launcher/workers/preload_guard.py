"""Preloads the modules that --preload lists, and watches each worker for changes that the script's text hid."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from preload_imports import WORKING_DIRECTORY, Imports, Patches, assign, globals_of, watch_imports
from preload_state import State
from preload_text import foresee_conflict


def surroundings() -> dict[str, str]:
    try:
        directory = os.getcwd()
    except OSError:
        directory = ""
    return {**os.environ, WORKING_DIRECTORY: directory}


class Guard:
    def __init__(self, imports: Imports, seedings: list[tuple[str, Callable[[], object]]]) -> None:
        self.imports, self.seedings = imports, seedings
        # Those that an ordinary start would not have loaded yet.
        self.pending = set(imports.modules)
        self.patches = Patches()

    def start(self) -> None:
        self.expected = surroundings()
        if self.pending:
            watch_imports(self.patches, self.on_import)

    def on_import(self, names: list[str]) -> None:
        for name in names:
            if name in self.pending:
                needed = self.imports.needed_by([name], self.pending)
                if stale := self.stale_among(needed):
                    self.forget(stale)
                else:
                    self.hand_over(needed)
        if not self.pending:
            self.patches.undo()

    def stale_among(self, modules: set[str]) -> dict[str, str]:
        """Those that would load differently now, each with what has changed."""
        now, stale = surroundings(), {}
        for variable in sorted({name for name, _ in now.items() ^ self.expected.items()}):
            what = "the working directory" if variable == WORKING_DIRECTORY else variable
            stale.update(dict.fromkeys(self.imports.readers(variable, modules), what))
        if sys.path not in (self.imports.path, self.imports.final_path):
            stale.update(dict.fromkeys(self.imports.displaced(sys.path, modules), "sys.path"))
        return stale

    def hand_over(self, modules: set[str]) -> None:
        self.pending -= modules
        for module, name, value in self.imports.assignments:
            if module in modules:
                assign(name, value)
                self.expected.pop(name, None)
                self.expected.update({} if value is None else {name: value})
        for module, seed in self.seedings:
            if module in modules:
                seed()

    def forget(self, stale: dict[str, str]) -> None:
        """Makes Python import them afresh, with all that depends on them."""
        modules, affected = self.imports.modules, set(stale)
        while more := {name for name in self.pending - affected if not affected.isdisjoint(modules[name].imports)}:
            affected |= more
        reader, what = next(iter(stale.items()))
        why = f"{what} changed before the script imported {reader}"
        # A native library cannot be loaded twice, and running the script again would repeat what it has done.
        if native := sorted(name for name in affected if modules[name].libraries):
            package = modules[native[0]].package
            say(f"{why}, and {package} cannot be loaded again. Make that change before gpulaunch, or drop --preload")
            os._exit(1)
        say(f"{why}, so this worker imports it afresh")
        self.pending -= affected
        for name in affected:
            parent, _, child = name.rpartition(".")
            if parent not in affected and globals_of(parent).get(child) is sys.modules.get(name):
                globals_of(parent).pop(child, None)
            sys.modules.pop(name, None)


def say(words: str) -> None:
    os.write(2, os.fsencode(f"gpulaunch: --preload: {words}\n"))


class Listed:
    def __init__(self, given: dict[str, Any]) -> None:
        self.names: list[str] = given["modules"]
        self.imports, self.patches = Imports(given["read_by_libraries"]), Patches()
        self.state = State(self.imports, self.patches)

    def make_imports(self) -> None:
        imports, script = self.imports, sys.argv[0]
        if script != "-m" and (not os.path.isfile(script) or script.endswith((".pyc", ".pyz", ".zip"))):
            imports.problem = f"{script} is not a Python source file"
            return
        environment = dict(os.environ)
        self.state.watch()
        watch_imports(self.patches, lambda names: imports.current.imports.update(names))
        try:
            for name in self.names:
                __import__(name)
        finally:
            self.patches.undo(copies_in=imports.modules)
        imports.final_path = list(sys.path)
        imports.modules = {name: module for name, module in imports.modules.items() if name in sys.modules}
        imports.take_back_assignments(environment)
        self.state.conclude(script)
        self.state.remove_temporaries()
        imports.problem = imports.problem or foresee_conflict(imports, self.names, sys.argv)

    def summary(self) -> str:
        return ", ".join(self.names)

    def staleness(self) -> str:
        """The user has chosen to keep them across restarts."""
        return ""

    def serve(self, fork_workers: Callable[[], None]) -> None:
        """Returns only in a worker."""
        self.make_imports()
        fork_workers()
        Guard(self.imports, self.state.seedings).start()
