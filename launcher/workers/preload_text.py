"""Reads the script, and the code that it uses, for changes that come before its own import of a preloaded module.

Nothing of the script is run. A change counts if it may happen, and an import only if it must.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import importlib.util
import os
import pathlib
import sys
from typing import Any, Iterable, Iterator

from preload_imports import WORKING_DIRECTORY, Imports, absolute_name, globals_of, with_parents
from preload_plan import is_installed, is_standard

# Bytes to read of each installed package that the user's code imports. The rest is left to the guard in the worker.
BUDGET = 200_000
ENVIRONMENTS = {"environ", "environb"}
READING_METHODS = {"get", "copy", "items", "keys", "values", "__contains__", "__getitem__"}
READING_FUNCTIONS = {"dict", "len", "list", "print", "pprint", "set", "sorted", "str"}
# All that an expression may use for its value to be worked out here.
PURE_NAMES = {"os": os, "pathlib": pathlib, "Path": pathlib.Path, "str": str, "osp": os.path, "path": os.path}
PURE_ATTRIBUTES = {
    "Path",
    "path",
    "abspath",
    "dirname",
    "expanduser",
    "join",
    "normpath",
    "realpath",
    "getcwd",
    "pardir",
}
PURE_ATTRIBUTES |= {"absolute", "as_posix", "cwd", "joinpath", "parent", "parents", "resolve"}


class Conflict(Exception):
    pass


def last_word(node: ast.AST | None) -> str:
    return getattr(node, "id", getattr(node, "attr", ""))


def is_sys_path(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "path" and last_word(node.value).endswith("sys")


class Source:
    def __init__(self, file: str, package: str, is_main: bool) -> None:
        self.file, self.package, self.is_main = file, package, is_main
        self.values: dict[str, Any] = {**PURE_NAMES, "__file__": os.path.abspath(file)}
        self.aliases: dict[str, str] = {}

    def word(self, node: ast.AST | None) -> str:
        return self.aliases.get(last_word(node), last_word(node))

    def text_of(self, node: ast.expr | None) -> str | None:
        value = self.value_of(node)
        return os.fsdecode(value) if isinstance(value, (str, bytes, pathlib.Path)) else None

    def value_of(self, node: ast.expr | None) -> object:
        """None unless it is made of constants and paths."""
        if node is None:
            return None
        for part in ast.walk(node):
            is_impure = isinstance(part, ast.Attribute) and part.attr not in PURE_ATTRIBUTES
            if is_impure or isinstance(part, (ast.Pow, ast.Mult, ast.LShift, ast.NamedExpr, ast.comprehension)):
                return None
        try:
            return eval(compile(ast.Expression(node), "", "eval"), {"__builtins__": {}}, self.values)
        except Exception:
            return None


class Reader:
    def __init__(self, imports: Imports, preloaded: list[str]) -> None:
        self.imports = imports
        self.pending = frozenset(imports.modules)
        self.preloaded = self.pending.intersection(preloaded)
        self.path = list(sys.path)
        self.budget = BUDGET
        self.budgeted: set[str] = set()
        self.trees: dict[str, ast.Module] = {}
        self.definitions: dict[str, dict[ast.AST, Source]] = {}
        self.followed: set[tuple[ast.AST, int]] = set()
        self.doubt = ""
        self.source = Source("", "", is_main=False)

    def place(self, node: ast.AST) -> str:
        file = self.source.file
        name = file.rpartition("-packages/")[2] if is_installed(file) else os.path.basename(file)
        return f"{name}:{getattr(node, 'lineno', 1)}"

    @contextlib.contextmanager
    def perhaps(self) -> Iterator[None]:
        pending = self.pending
        yield
        self.pending = pending

    def follow(self, node: ast.AST, body: Iterable[ast.AST], source: Source) -> None:
        if (node, len(self.pending)) not in self.followed:
            self.followed.add((node, len(self.pending)))
            outer, self.source = self.source, source
            self.read_all(body)
            self.source = outer

    def read_file(self, file: str, package: str = "", is_main: bool = False) -> None:
        if file not in self.trees:
            if not self.pending or is_standard(file) or (is_installed(file) and self.budget < 0 and not is_main):
                return
            try:
                content = pathlib.Path(file).read_bytes()
                self.trees[file] = ast.parse(content)
            except (OSError, SyntaxError, ValueError):
                return
            self.budget -= len(content) * is_installed(file)
        self.follow(self.trees[file], self.trees[file].body, Source(file, package, is_main))

    def find(self, name: str) -> importlib.machinery.ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        if parent:
            places = (spec := self.find(parent)) and spec.submodule_search_locations
            return importlib.machinery.PathFinder.find_spec(child, list(places)) if places else None
        with contextlib.suppress(ImportError, ValueError):
            return importlib.machinery.PathFinder.find_spec(name, self.path) or importlib.util.find_spec(name)
        return None

    def read_module(self, name: str, is_main: bool = False) -> None:
        if (spec := self.find(name)) is None:
            return
        is_package = spec.submodule_search_locations is not None
        if spec.origin and spec.origin.endswith(".py"):
            self.read_file(spec.origin, name if is_package else name.rpartition(".")[0], is_main and not is_package)
        if is_main and is_package:
            self.read_module(f"{name}.__main__", is_main)

    def read_import(self, module: str) -> None:
        for name in with_parents(module):
            if name in self.pending:
                needed = self.imports.needed_by([name], self.pending)
                modules = [self.imports.modules[each] for each in needed]
                if self.doubt and any(m.libraries or (m.variables and not is_standard(m.file)) for m in modules):
                    raise Conflict(f"{self.doubt} before {name} is imported")
                self.pending -= needed
            elif name not in sys.modules:
                if name not in self.budgeted and "." not in name and not is_installed(self.source.file):
                    self.budgeted.add(name)
                    self.budget = BUDGET
                self.read_module(name)

    def read_import_from(self, node: ast.ImportFrom) -> None:
        module = absolute_name(node.module or "", self.source.package, node.level)
        self.read_import(module)
        for alias in node.names:
            self.source.aliases[alias.asname or alias.name] = alias.name
            if module == "os.path" and alias.name in PURE_ATTRIBUTES:
                self.source.values[alias.asname or alias.name] = getattr(os.path, alias.name, None)
            self.read_import(f"{module}.{alias.name}")
            if module in self.imports.modules:
                # A lazy package imports the part that defines the name.
                for name in [name for name in self.pending if name.startswith(f"{module}.")]:
                    value = globals_of(name).get(alias.name)
                    if isinstance(value, type) and value.__module__ == name:
                        self.read_import(name)

    def suspect(self, node: ast.AST, deed: str) -> None:
        """A change that the text does not spell out."""
        self.doubt = self.doubt or f"{self.place(node)} {deed}"
        if self.preloaded and self.preloaded <= self.pending:
            raise Conflict(f"{self.doubt} before {min(self.preloaded)} is imported")

    def change(self, node: ast.AST, variable: str | None, value: str | None = None) -> None:
        if variable is None:
            self.suspect(node, "may set any variable")
        elif value is None or value != os.environ.get(variable):
            for reader in self.imports.readers(variable, self.pending):
                what = "the working directory" if variable == WORKING_DIRECTORY else variable
                raise Conflict(f"{self.place(node)} changes {what} before the import of {reader}, which reads it")

    def change_path(self, node: ast.AST, entry: str | None, is_first: bool) -> None:
        if entry is None:
            self.suspect(node, "changes sys.path")
            return
        self.path.insert(0 if is_first else len(self.path), entry)
        for name in self.imports.displaced(self.path, self.pending):
            raise Conflict(f"{self.place(node)} changes sys.path, and with it what {name} is or imports")

    def read_environment_call(self, node: ast.Call, method: str) -> None:
        first, second, *_ = [*node.args, None, None]
        if method == "update" and (first is None or isinstance(first, ast.Dict)):
            for key, value in zip(first.keys, first.values) if first else ():
                self.change(node, self.source.text_of(key), self.source.text_of(value))
            for keyword in node.keywords:
                self.change(node, keyword.arg, self.source.text_of(keyword.value))
        elif method in ("setdefault", "pop", "unsetenv"):
            name = self.source.text_of(first)
            if name is None or (name in os.environ) != (method == "setdefault"):
                self.change(node, name)
        elif method == "putenv":
            self.change(node, self.source.text_of(first), self.source.text_of(second))
        elif method not in READING_METHODS:
            self.change(node, None)

    def read_call(self, node: ast.Call) -> None:
        word, owner = self.source.word(node.func), getattr(node.func, "value", None)
        is_environment = self.source.word(owner) in ENVIRONMENTS
        for argument in node.args:
            if not (word in READING_FUNCTIONS and self.source.word(argument) in ENVIRONMENTS):
                self.read(argument)
        self.read_all(keyword.value for keyword in node.keywords if last_word(keyword.value) not in ENVIRONMENTS)
        if is_environment or word in ("putenv", "unsetenv"):
            self.read_environment_call(node, word)
        elif word == "getattr" and node.args[1:] and self.source.text_of(node.args[1]) in ENVIRONMENTS:
            self.change(node, None)
        elif word == "chdir":
            self.change(node, WORKING_DIRECTORY)
        elif word == "addsitedir" or (is_sys_path(owner) and word not in ("copy", "count", "index")):
            is_known = word in ("addsitedir", "append", "insert") and node.args
            self.change_path(node, self.source.text_of(node.args[-1]) if is_known else None, word == "insert")
        elif word in ("import_module", "__import__", "run_module", "run_path", "exec", "exec_module"):
            self.read_loading(node, word)
        else:
            self.read(node.func)

    def read_loading(self, node: ast.Call, function: str) -> None:
        target = self.source.text_of(node.args[0]) if node.args and not function.startswith("exec") else None
        if not target or target.startswith("."):
            if not is_installed(self.source.file):
                self.suspect(node, "runs code that may set any variable")
        elif function == "run_path":
            self.read_file(target, is_main=True)
        elif function == "run_module":
            self.read_module(target, is_main=True)
        else:
            self.read_import(target)

    def read_use(self, name: str) -> None:
        """Of whatever function or class has that name."""
        for node, source in list(self.definitions.get(name, {}).items()):
            body = getattr(node, "body", [])
            source.values.update({part.arg: None for part in ast.walk(node) if isinstance(part, ast.arg)})
            if isinstance(node, ast.ClassDef):
                body = [line for method in body if getattr(method, "name", "").startswith("__") for line in method.body]
            with contextlib.nullcontext() if source.file == self.source.file else self.perhaps():
                self.follow(node, body, source)

    def read_assignment(self, node: ast.AST, targets: list[ast.expr], value: ast.expr | None) -> None:
        if value:
            self.read(value)
        for target in targets:
            if isinstance(target, ast.Name) and self.source.word(target) not in ENVIRONMENTS:
                # A name that is bound twice may have either value.
                is_plain = isinstance(node, (ast.Assign, ast.AnnAssign)) and target.id not in self.source.values
                self.source.values[target.id] = self.source.value_of(value) if is_plain else None
            elif isinstance(target, ast.Subscript) and self.source.word(target.value) in ENVIRONMENTS:
                # Python 3.8 wraps the key.
                key = target.slice if isinstance(target.slice, ast.expr) else getattr(target.slice, "value", None)
                is_plain = isinstance(node, ast.Assign)
                self.change(node, self.source.text_of(key), self.source.text_of(value) if is_plain else None)
            elif is_sys_path(target) or is_sys_path(getattr(target, "value", None)):
                self.change_path(node, None, is_first=True)
            elif isinstance(target, (ast.Tuple, ast.List)):
                self.read_assignment(node, target.elts, None)
            else:
                self.read(target)

    def read_branches(self, node: ast.If) -> None:
        test = node.test
        if isinstance(test, ast.Compare) and last_word(test.left) == "__name__" and isinstance(test.ops[0], ast.Eq):
            self.read_all(node.body if self.source.is_main else node.orelse)
            return
        self.read(test)
        for branch in [node.orelse] if last_word(test) == "TYPE_CHECKING" else [node.body, node.orelse]:
            with self.perhaps():
                self.read_all(branch)

    def read_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self.read(node)

    def read(self, node: ast.AST) -> None:
        if not self.pending:
            return
        if isinstance(node, ast.Import):
            for alias in node.names:
                self.read_import(alias.name)
        elif isinstance(node, ast.ImportFrom):
            self.read_import_from(node)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            self.definitions.setdefault(node.name, {})[node] = self.source
            self.read_all([*node.decorator_list, *(node.body if isinstance(node, ast.ClassDef) else ())])
        elif isinstance(node, (ast.Assign, ast.Delete)):
            self.read_assignment(node, node.targets, getattr(node, "value", None))
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign)):
            self.read_assignment(node, [node.target], node.value)
        elif isinstance(node, ast.If):
            self.read_branches(node)
        elif isinstance(node, ast.Call):
            self.read_call(node)
        elif isinstance(node, (ast.Name, ast.Attribute)) and self.source.word(node) in ENVIRONMENTS:
            self.change(node, None)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            self.read_use(self.source.word(node))
        elif isinstance(node, ast.Attribute):
            self.read(node.value)
            with self.perhaps():
                self.read_use(node.attr)
        elif isinstance(node, ast.Name):
            self.source.values[node.id] = None
        else:
            only_reads = isinstance(node, (ast.Subscript, ast.Compare, ast.For, ast.comprehension, ast.Dict, ast.BinOp))
            children = ast.iter_child_nodes(node)
            with self.perhaps() if isinstance(node, ast.ExceptHandler) else contextlib.nullcontext():
                self.read_all(c for c in children if not (only_reads and self.source.word(c) in ENVIRONMENTS))


def foresee_conflict(imports: Imports, preloaded: list[str], command: list[str]) -> str:
    """Why the script must import the modules itself. Empty if its text shows no reason."""
    reader, finders = Reader(imports, preloaded), dict(sys.path_importer_cache)
    try:
        if command[0] == "-m":
            reader.read_import(command[1].rpartition(".")[0])
            reader.read_module(command[1], is_main=True)
        else:
            reader.read_file(command[0], is_main=True)
    except Conflict as conflict:
        return str(conflict)
    except RecursionError:
        return "the script's calls go too deep to follow"
    finally:
        # It remembers directories as missing, which the script may yet make.
        sys.path_importer_cache.clear()
        sys.path_importer_cache.update(finders)
    return ""
