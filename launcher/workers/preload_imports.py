"""Records what each preloaded module imports, and what it reads of its surroundings, while it is imported."""

from __future__ import annotations

import builtins
import ctypes
import functools
import importlib.machinery
import mmap
import os
import sys
from types import FunctionType, ModuleType
from typing import Any, Callable, Container, Iterable, Iterator

from preload_plan import EXAMINED, is_installed, is_standard

BOOTSTRAP: Any = sys.modules["_frozen_importlib"]
# No variable can have this name.
WORKING_DIRECTORY = "="
INHERITED = object()


@functools.lru_cache(maxsize=None)
def with_parents(name: str) -> tuple[str, ...]:
    parts = name.split(".")
    return tuple(".".join(parts[: count + 1]) for count in range(len(parts)))


def absolute_name(name: str, package: str, level: int) -> str:
    return f"{package.rsplit('.', level - 1)[0]}.{name}".rstrip(".") if level else name


class StandIn:
    """For a function of a module. Like a built-in, it does not become a method when a class keeps it."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.call = call

    __call__ = property(lambda self: self.call)


class Patches:
    """Watches calls of other people's functions, until it is undone."""

    def __init__(self) -> None:
        self.made: list[tuple[Any, str, Any, Any]] = []

    def before(self, owner: Any, name: str, observe: Callable[..., object]) -> None:
        self.around(owner, name, observe, None)

    def after(self, owner: Any, name: str, observe: Callable[[Any], object]) -> None:
        self.around(owner, name, None, observe)

    def around(
        self, owner: Any, name: str, before: Callable[..., object] | None, after: Callable[[Any], object] | None
    ) -> None:
        original = getattr(owner, name)

        def call(*arguments: Any, **options: Any) -> Any:
            if before and self.made:
                before(*arguments, **options)
            try:
                result = original(*arguments, **options)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            if after and self.made:
                after(result)
            return result

        patch = functools.wraps(original)(call) if isinstance(original, FunctionType) else StandIn(original, call)
        self.replace(owner, name, patch)

    def replace(self, owner: Any, name: str, patch: Any) -> None:
        self.made.append((owner, name, vars(owner).get(name, INHERITED), patch))
        setattr(owner, name, patch)

    def undo(self, copies_in: Iterable[str] = ()) -> None:
        """Also where those modules took a patch with `from os import ...`."""
        made, self.made = self.made, []
        for owner, name, original, patch in reversed(made):
            if getattr(owner, name) is patch:
                delattr(owner, name) if original is INHERITED else setattr(owner, name, original)
        # From the first patch of each, as a function may be watched twice.
        first = {(id(owner), name): original for owner, name, original, _ in reversed(made)}
        originals = {id(patch): first[id(owner), name] for owner, name, was, patch in made if was is not INHERITED}
        for names in map(globals_of, copies_in):
            if not originals.keys().isdisjoint(map(id, names.values())):
                names.update({name: originals[id(value)] for name, value in names.items() if id(value) in originals})


def globals_of(name: str) -> dict[str, Any]:
    """Without waking a module that loads lazily."""
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def watch_imports(patches: Patches, observe: Callable[[list[str]], object]) -> None:
    """Tells which modules an import may need, whether they are loaded already or not."""

    def statement(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> None:
        name = absolute_name(name, (globals or {}).get("__package__") or "", level)
        names = list(with_parents(name))
        for item in fromlist or ():
            names.append(f"{name}.{item}")
            # A lazy package keeps what it has fetched once, and does not import for it again.
            value = globals_of(name).get(item)
            if issubclass(type(value), (type, FunctionType)) and str(value.__module__).startswith(f"{name}."):
                names.append(value.__module__)
        observe(names)

    def function(name: str, package: str | None = None, level: int = 0) -> None:
        observe(list(with_parents(absolute_name(name, package or "", level))))

    patches.before(builtins, "__import__", statement)
    patches.before(BOOTSTRAP, "_gcd_import", function)


class LinkMap(ctypes.Structure):
    """As in <link.h>."""

    _fields_ = (
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("ld", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def loaded_libraries(address: int = ctypes.CDLL(None)._handle) -> Iterator[bytes]:
    while address:
        entry = LinkMap.from_address(address)
        yield entry.name
        address = entry.next


@functools.lru_cache(maxsize=None)
def mentions(library: bytes, variable: str) -> bool:
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(os.fsencode(variable)) >= 0
    except (OSError, ValueError):
        return True


def assign(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class Module:
    def __init__(self, name: str, file: str) -> None:
        self.name, self.file, self.package = name, file, name.partition(".")[0]
        self.is_examined = self.package in EXAMINED or not file or is_standard(file)
        self.imports = set(with_parents(name)[:-1])
        # The user's own code may open a file by a relative name.
        self.variables = set() if self.is_examined or is_installed(file) else {WORKING_DIRECTORY}
        self.libraries: list[bytes] = []


class Imports:
    def __init__(self, read_by_libraries: list[str]) -> None:
        self.read_by_libraries = tuple(read_by_libraries)
        self.modules: dict[str, Module] = {}
        self.path = self.final_path = list(sys.path)
        # What a module did that the script could undo or see too early. A worker does it at its own import.
        self.assignments: list[tuple[str, str, str | None]] = []
        self.problem = ""
        self.on_look_up: Callable[[str], None] = lambda _: None
        self.stack = [Module("", "")]
        self.libraries = set(loaded_libraries())

    @property
    def current(self) -> Module:
        return self.stack[-1]

    def object_to(self, deed: str, module: Module | None = None) -> None:
        self.problem = self.problem or f"{(module or self.current).name or 'a module'} {deed}"

    def watch(self, patches: Patches, on_switch: Callable[[Module, Module], None]) -> None:
        """`on_switch` gets the module that has been running, and the one that runs next."""
        load = BOOTSTRAP._load_unlocked

        def switch(ran: Module, runs: Module) -> None:
            if ran.file.endswith(".so"):
                self.note_libraries()
            on_switch(ran, runs)

        def load_module(spec: importlib.machinery.ModuleSpec) -> Any:
            # A worker may be forked within an import.
            if not patches.made:
                return load(spec)
            module = self.modules[spec.name] = Module(spec.name, spec.origin or "")
            self.current.imports.add(spec.name)
            switch(self.current, module)
            self.stack.append(module)
            try:
                return load(spec)
            finally:
                if patches.made:
                    switch(module, self.stack[-2])
                self.stack.pop()

        patches.replace(BOOTSTRAP, "_load_unlocked", load_module)
        environment = type(os.environ)
        patches.before(environment, "__getitem__", self.note_look_up)
        patches.before(environment, "__iter__", self.note_listing)
        patches.before(environment, "__setitem__", self.note_assignment)
        patches.before(environment, "__delitem__", self.note_assignment)
        patches.after(os, "getcwd", self.note_directory)
        patches.after(ctypes, "_dlopen", lambda _: self.note_libraries())

    def note_look_up(self, _: object, name: str | bytes) -> None:
        # items() looks up every name, which note_listing has dealt with.
        if sys._getframe(2).f_code.co_name != "__iter__":
            self.current.variables.add(os.fsdecode(name))
            self.on_look_up(os.fsdecode(name))

    def note_listing(self, _: object) -> None:
        frame = sys._getframe()
        while frame.f_back and is_standard(frame.f_code.co_filename):
            frame = frame.f_back
        lister = self.modules.get(frame.f_globals.get("__name__", ""), self.current)
        if lister.is_examined:
            self.current.variables.add(f"{lister.package.upper()}_*")
        else:
            self.object_to("reads the whole environment, which is different for each worker", lister)

    def note_assignment(self, _: object, name: str | bytes, value: str | bytes | None = None) -> None:
        self.assignments.append((self.current.name, os.fsdecode(name), None if value is None else os.fsdecode(value)))

    def take_back_assignments(self, environment: dict[str, str]) -> None:
        for _, name, _ in self.assignments:
            assign(name, environment.get(name))

    def note_directory(self, _: str) -> None:
        if not self.current.is_examined:
            self.current.variables.add(WORKING_DIRECTORY)

    def note_libraries(self) -> None:
        new = set(loaded_libraries()) - self.libraries
        self.libraries |= new
        if not is_standard(self.current.file):
            self.current.libraries += new

    def needed_by(self, names: Iterable[str], among: Container[str]) -> set[str]:
        """What importing those would load, if only `among` were not loaded yet."""
        found = {name for name in names if name in among}
        queue = list(found)
        while queue:
            new = [name for name in self.modules[queue.pop()].imports if name in among and name not in found]
            found.update(new)
            queue += new
        return found

    def readers(self, variable: str, among: Iterable[str]) -> Iterator[str]:
        modules = [self.modules[name] for name in sorted(among)]
        names = {variable, variable.partition("_")[0] + "_*"}
        yield from (module.name for module in modules if not names.isdisjoint(module.variables))
        if variable.startswith(self.read_by_libraries):
            yield from (module.name for module in modules if any(mentions(f, variable) for f in module.libraries))

    def displaced(self, path: list[str], among: Iterable[str]) -> Iterator[str]:
        """Those that are another file under this sys.path, or that tried to import what only it can find."""

        @functools.lru_cache(maxsize=None)
        def has_moved(name: str) -> bool:
            specs = [importlib.machinery.PathFinder.find_spec(name, entries) for entries in (self.path, path)]
            before, after = [spec and spec.origin and os.path.realpath(spec.origin) for spec in specs]
            return before != after

        for name in sorted(among):
            missing = [other for other in self.modules[name].imports if "." not in other and other not in sys.modules]
            if any(map(has_moved, missing if "." in name else [name, *missing])):
                yield name
