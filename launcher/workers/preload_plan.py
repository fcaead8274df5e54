"""Reads the start of a script, without running it, for the imports that nothing ahead of them can affect.

Only what is known to be harmless may come before an import. Anything else ends the list.
"""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import json
import os
import sys
import warnings

# They join a job, take a GPU or patch the interpreter from C, where the preloader cannot see it.
NEVER_FORKED = {"debugpy", "eventlet", "gevent", "horovod", "mpi4py", "pycuda", "smdistributed", "torch_xla"}
# What these draw, list and register as they are imported was examined, and does not tell one process from another.
# Those that go through the whole environment look for names that start with their own.
EXAMINED = {"datasets", "filelock", "fsspec", "multiprocess", "numpy", "sympy", "torch", "tqdm", "transformers"}
EXAMINED |= {"jax", "joblib", "psutil", "rich", "scipy"}

HARMLESS_PRELOADS = ("malloc", "libstdc++", "libgomp", "libiomp", "libnccl.so")
VARIABLE_READERS = {"os.getenv", "os.environ.get"}
HARMLESS_CALLS = {"bool", "float", "int", "len", "str", "os.getcwd", "pathlib.Path"}
HARMLESS_CALLS |= {f"os.path.{name}" for name in ("abspath", "basename", "dirname", "join", "realpath")}
HARMLESS_CALLS |= {"time.monotonic", "time.perf_counter", "time.time"}
HARMLESS_VALUES = {"__file__", "__name__", "sys.argv", "bool", "bytes", "dict", "float", "int", "list", "str", "tuple"}
HARMLESS_PARTS = (ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Subscript, ast.Slice, ast.JoinedStr)
HARMLESS_OPERATIONS = (ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.FormattedValue)


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def is_standard(file: str) -> bool:
    is_ours = file.startswith(("<frozen ", "<gpulaunch ")) or file in ("built-in", "frozen")
    return is_ours or (file.startswith(os.path.dirname(os.__file__) + "/") and not is_installed(file))


@functools.lru_cache(maxsize=None)
def built_from_directories(site: str) -> set[str]:
    """The packages there that `pip install .` made. conda's recipes leave the same record."""
    packages: set[str] = set()
    for record in [os.path.join(site, name) for name in os.listdir(site) if name.endswith(".dist-info")]:
        try:
            with open(f"{record}/direct_url.json", "rb") as origin, open(f"{record}/INSTALLER", "rb") as installer:
                if "dir_info" not in json.load(origin) or b"conda" in installer.read():
                    continue
            with open(f"{record}/RECORD", "rb") as files:
                packages.update(os.fsdecode(line).split("/")[0].split(".")[0] for line in files)
        except (OSError, ValueError):
            continue
    return packages - EXAMINED


def is_users_own(file: str) -> bool:
    if not is_installed(file):
        return not is_standard(file)
    site, mark, inside = file.rpartition("-packages/")
    package = inside.split("/")[0].split(".")[0]
    # The script may be installed itself.
    is_scripts = sys.argv[1].split(".")[0] == package if sys.argv[0] == "-m" else f"{mark}{package}/" in sys.argv[0]
    return is_scripts or package in built_from_directories(site + mark)


def find(name: str) -> importlib.machinery.ModuleSpec | None:
    """Without importing its parents."""
    parent, _, child = name.rpartition(".")
    if parent:
        places = (spec := find(parent)) and spec.submodule_search_locations
        return importlib.machinery.PathFinder.find_spec(child, list(places)) if places else None
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


class End(Exception):
    pass


def check_interpreter(python: str, loaded_at_start: set[str]) -> None:
    """All that starts before a script would run once, and not in each worker."""
    places = [python] if "/" in python else [os.path.join(entry, python) for entry in os.get_exec_path()]
    program = os.path.realpath(next(filter(os.path.isfile, places), python))
    # pyenv's and asdf's shims only choose a version.
    if program != os.path.realpath(sys.executable) and "/shims/" not in python:
        raise End(f"{python} is a wrapper, which each worker must run")
    for library in os.environ.get("LD_PRELOAD", "").replace(":", " ").split():
        if not any(name in os.path.basename(library) for name in HARMLESS_PRELOADS):
            raise End(f"LD_PRELOAD has {library}, which each worker must load")
    if sys.gettrace() or sys.getprofile():
        raise End("a debugger or profiler starts with Python")
    for name in loaded_at_start:
        file = getattr(sys.modules.get(name), "__file__", None) or "built-in"
        if not is_standard(file) and (name.endswith("customize") or not is_installed(file)) and name != "__main__":
            raise End(f"{file} runs as Python starts")


def hiding_file(loaded_at_start: set[str]) -> str:
    """A file beside the script that an ordinary start would import in place of a module that is loaded here."""
    try:
        names = {name.split(".")[0] for name in os.listdir(sys.path[0])}
    except OSError:
        return ""
    for name in sorted(names.intersection(sys.modules) - loaded_at_start):
        if (spec := find(name)) and spec.has_location and is_users_own(str(spec.origin)):
            return str(spec.origin)
    return ""


class Step:
    """One module's import, as the script has it."""

    def __init__(self, statement: ast.Import | ast.ImportFrom, file: str, module: str, is_standard: bool) -> None:
        self.statement, self.file, self.module, self.is_standard = statement, file, module, is_standard
        self.names = [alias.name for alias in statement.names] if isinstance(statement, ast.ImportFrom) else []
        self.read_before: frozenset[str] = frozenset()  # the script's own look-ups of variables

    def __str__(self) -> str:
        return f"{self.module} ({', '.join(self.names)})" if self.names else self.module


class Plan:
    def __init__(self, python: str, loaded_at_start: set[str]) -> None:
        self.python, self.loaded_at_start = python, loaded_at_start
        self.steps: list[Step] = []
        self.ending = "the script imports no installed package"
        self.file = ""
        self.meanings: dict[str, str] = {}  # of the names that imports have bound; empty for a plain value
        self.functions: dict[str, ast.FunctionDef] = {}
        self.variables: set[str] = set()
        try:
            check_interpreter(python, loaded_at_start)
            self.read_entrypoint()
            self.ending = "" if any(not step.is_standard for step in self.steps) else self.ending
        except End as end:
            self.ending = str(end)
        while self.steps and self.steps[-1].is_standard:
            self.steps.pop()

    @property
    def essence(self) -> list[tuple[str, frozenset[str]]]:
        return [(str(step), step.read_before) for step in self.steps]

    def read_entrypoint(self) -> None:
        if sys.argv[0] != "-m":
            return self.read_file(sys.argv[0], is_main=True)
        parts = [*sys.argv[1].split("."), "__main__"]
        for count in range(1, len(parts) + 1):
            if (spec := find(".".join(parts[:count]))) is None:
                raise End(f"{sys.argv[1]} was not found")
            is_package = spec.submodule_search_locations is not None
            if spec.origin:
                self.read_file(spec.origin, is_main=not is_package)
            if not is_package:
                break

    def read_file(self, file: str, is_main: bool) -> None:
        self.file, self.is_main, self.meanings, self.functions = os.path.abspath(file), is_main, {}, {}
        try:
            # Reading a pipe would empty it.
            if not os.path.isfile(file):
                raise End(f"{file} is not a Python source file")
            with open(file, "rb") as source, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(source.read()).body
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            raise End(f"{file} cannot be read as Python: {error}") from None
        self.read_all(body)

    def end(self, node: ast.stmt, deed: str) -> End:
        return End(f"{os.path.basename(self.file)}:{node.lineno} {deed}")

    def read_all(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if not self.read(statement):
                raise self.end(statement, "may affect the imports after it")

    def read(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self.add(ast.copy_location(ast.Import([alias]), node), alias.name)
                package = alias.name.split(".")[0]
                self.meanings[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            self.add(node, "." * node.level + (node.module or ""))
            self.meanings.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            targets = [part for target in targets for part in getattr(target, "elts", [target])]
            names = [target.id for target in targets if isinstance(target, ast.Name)]
            if len(names) < len(targets) or not self.are_harmless(node.value, getattr(node, "annotation", None)):
                return False
            self.meanings.update(dict.fromkeys(names, ""))
        elif isinstance(node, ast.FunctionDef):
            return self.read_definition(node)
        elif isinstance(node, ast.If):
            return self.read_branch(node)
        elif isinstance(node, ast.Try):
            # An import that fails ends the list, so the handlers do not matter.
            self.read_all([*node.body, *node.orelse, *node.finalbody])
        elif isinstance(node, ast.Expr):
            return self.read_call(node.value) or self.are_harmless(node.value)
        else:
            return isinstance(node, ast.Pass)
        return True

    def add(self, statement: ast.Import | ast.ImportFrom, module: str) -> None:
        package = module.split(".")[0]
        if package and (spec := find(package)) is None:
            raise self.end(statement, f"imports {package}, which is not installed")
        places = [spec.origin] if package and spec and spec.origin else []
        places += [f"{place}/" for place in (package and spec and spec.submodule_search_locations) or ()]
        if not package or any(map(is_users_own, places)):
            raise self.end(statement, f"imports {module}, which is the job's own code")
        if package in NEVER_FORKED:
            raise self.end(statement, f"imports {package}, which does not survive a fork")
        self.steps.append(step := Step(statement, self.file, module, all(map(is_standard, places))))
        step.read_before = frozenset(self.variables)

    def read_definition(self, node: ast.FunctionDef) -> bool:
        arguments = [part for part in ast.walk(node.args) if isinstance(part, ast.arg)]
        annotations = [node.returns, *(argument.annotation for argument in arguments)]
        if node.decorator_list or not self.are_harmless(*node.args.defaults, *node.args.kw_defaults, *annotations):
            return False
        self.meanings[node.name] = meaning = f"def {node.lineno}"
        if not arguments and not any(isinstance(part, (ast.Yield, ast.YieldFrom)) for part in ast.walk(node)):
            self.functions[meaning] = node
        return True

    def read_call(self, node: ast.expr) -> bool:
        """Of the script's own main(), which may hold the imports."""
        is_plain = isinstance(node, ast.Call) and not node.args and not node.keywords
        function = (
            self.functions.pop(self.meaning(node.func), None) if isinstance(node, ast.Call) and is_plain else None
        )
        if function:
            outer = dict(self.meanings)
            self.read_all(function.body)
            self.meanings = outer
        return function is not None

    def read_branch(self, node: ast.If) -> bool:
        is_main_test = ast.dump(node.test) == ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)
        if not is_main_test and self.meaning(node.test) != "typing.TYPE_CHECKING":
            return False
        self.read_all(node.body if is_main_test and self.is_main else node.orelse)
        return True

    def meaning(self, node: ast.expr) -> str:
        """Such as os.path.join. Empty for a plain value, and its attributes."""
        if isinstance(node, ast.Attribute):
            return (owner := self.meaning(node.value)) and f"{owner}.{node.attr}"
        return self.meanings.get(node.id, node.id) if isinstance(node, ast.Name) else "?"

    def are_harmless(self, *nodes: ast.AST | None) -> bool:
        return all(self.is_harmless(node) for node in nodes if isinstance(node, ast.expr))

    def is_harmless(self, node: ast.expr) -> bool:
        """It changes nothing, and cannot tell whether a package has been imported."""
        if isinstance(node, ast.Name) and self.meaning(node) == "":
            return True
        if isinstance(node, (ast.Name, ast.Attribute)):
            return self.meaning(node) in HARMLESS_VALUES or self.meaning(node).startswith("typing.")
        if isinstance(node, ast.Call):
            function, values = self.meaning(node.func), [*node.args, *(keyword.value for keyword in node.keywords)]
            is_known = self.reads_variable(values) if function in VARIABLE_READERS else function in HARMLESS_CALLS
            return is_known and self.are_harmless(*values)
        if isinstance(node, ast.Subscript) and self.meaning(node.value) == "os.environ":
            return self.reads_variable([node.slice])
        return isinstance(node, HARMLESS_PARTS + HARMLESS_OPERATIONS) and self.are_harmless(*ast.iter_child_nodes(node))

    def reads_variable(self, arguments: list[ast.expr]) -> bool:
        names = [str(name.value) for name in arguments[:1] if isinstance(name, ast.Constant)]
        self.variables.update(names)
        return bool(names)
