"""Digests of the user's code: a module, the project modules and data files that it names, and library versions."""

import ast
import hashlib
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
lazy from importlib import metadata

from fabula.bus.code.import_times import get_import_time_ns
from fabula.bus.log.requests import compute_key

_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_DATA_SUFFIXES = (".csv", ".j2", ".jinja", ".jinja2", ".json", ".md", ".prompt", ".toml", ".txt", ".yaml", ".yml")
_IMPORT_FUNCTIONS = ("import_module", "__import__")


def compute_fingerprint(module_name: str) -> str | None:
    """Return the digest of the loaded module `module_name` and its dependencies.

    Return None if it has no file, or if the file of a loaded module has changed since its import, because the digest
    would then describe code that this process does not run.
    """
    dependencies = _get_dependencies(module_name)
    return dependencies.digest if dependencies and not dependencies.is_outdated() else None


def list_project_modules(module_name: str) -> list[str]:
    """Return the modules outside the installed libraries that `module_name` imports, directly or not.

    For a module with no file, as in a notebook, these are unknown, so return every loaded module.
    """
    dependencies = _get_dependencies(module_name)
    return list(dependencies.modules if dependencies else sys.modules)


def _get_dependencies(module_name: str) -> _Dependencies | None:
    if not (file_name := getattr(sys.modules.get(module_name), "__file__", None)):
        return None
    dependencies = _cache.get((module_name, file_name))
    if not dependencies or dependencies.has_changed():
        dependencies = _cache[module_name, file_name] = _Dependencies(module_name, Path(file_name))
    return dependencies


def is_library_file(file_name: str) -> bool:
    return file_name.startswith((*_LIBRARY_DIRECTORIES, "<frozen "))


class _Dependencies:
    """What a module depends on, read from its source, so that the result does not depend on which imports have run.

    Imports are followed within the module's own package and to any module outside the installed libraries.
    """

    def __init__(self, root_name: str, root_path: Path) -> None:
        self._root_name = root_name
        self.modules: dict[str, Path] = {}
        self._data_files: dict[Path, str] = {}
        self._library_versions: dict[str, str] = {}
        pending, visited = [*_list_parents(root_name), *self._add_module(root_name, root_path)], {root_name}
        while pending:
            package = (name := pending.pop()).partition(".")[0]
            if name in visited or package == "fabula" or not ((spec := _find_spec(name)) and spec.has_location):
                continue
            visited.add(name)
            if not is_library_file(str(spec.origin)) or package == root_name.partition(".")[0]:
                pending += self._add_module(name, Path(str(spec.origin)))
            elif name == package and name not in sys.stdlib_module_names:
                with suppress(metadata.PackageNotFoundError):
                    self._library_versions[name] = metadata.version(name)
        files = {path: name for name, path in self.modules.items()} | self._data_files
        self._change_times_ns = {path: _get_change_time_ns(path) for path in (*files, *(path.parent for path in files))}
        digests = sorted((name, _hash_file(path)) for path, name in files.items() if self._change_times_ns[path])
        self.digest = compute_key(digests, sorted(self._library_versions.items()))

    def has_changed(self) -> bool:
        return any(_get_change_time_ns(path) != time_ns for path, time_ns in self._change_times_ns.items())

    def is_outdated(self) -> bool:
        """Return True if a loaded module or a data file changed after it, or the root module, was imported."""
        root_time_ns = get_import_time_ns(self._root_name)
        import_times_ns = dict.fromkeys(self._data_files, root_time_ns) | {
            path: min(get_import_time_ns(name), root_time_ns)
            for name, path in self.modules.items()
            if name in sys.modules
        }
        return any(self._change_times_ns[path] > time_ns for path, time_ns in import_times_ns.items())

    def _add_module(self, name: str, path: Path) -> list[str]:
        """Record the module and its data files. Return the names that it may import, with their parent packages."""
        self.modules[name], imports = path, list[str]()
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        with suppress(OSError, SyntaxError, ValueError):  # an extension module has no source
            for node in ast.walk(ast.parse(path.read_bytes())):
                with suppress(ImportError, OSError, ValueError):
                    imports += _list_imports(node, package, path.parent)
                    self._data_files |= _find_data_files(node, path.parent)
        return [module for imported in imports for module in (*_list_parents(imported), imported)]


_cache: dict[tuple[str, str], _Dependencies] = {}


def _list_imports(node: ast.AST, package: str, directory: Path) -> Iterator[str]:
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            base = importlib.util.resolve_name("." * level + (module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in aliases)
        case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function), args=[argument, *_]):
            if function not in _IMPORT_FUNCTIONS:
                return
            if isinstance(argument, ast.Constant):
                yield importlib.util.resolve_name(str(argument.value), package)
                return
            # A computed name may be any module in the same directory, or in a package below it.
            for path in (*directory.glob("*.py"), *directory.glob("*/*.py")):
                yield ".".join(filter(None, (package, *path.relative_to(directory).with_suffix("").parts)))


def _find_data_files(node: ast.AST, directory: Path) -> dict[Path, str]:
    """Return the data files that a string literal may refer to, each with a name that is the same on every machine.

    The literal may be a file name, a glob pattern, the end of a computed name, or a subdirectory of `directory`.
    """
    if not (isinstance(node, ast.Constant) and isinstance(text := node.value, str)):
        return {}
    paths: list[Path] = []
    if text.endswith(_DATA_SUFFIXES):
        pattern = f"*{text}" if re.fullmatch(r"[._-][^/]*", text) else text
        for base in (directory, Path.cwd(), *directory.glob("[!._]*/")):
            paths += base.glob(pattern) if "*" in pattern and not Path(pattern).is_absolute() else [base / pattern]
    elif re.fullmatch(r"\w[\w/-]*", text):
        paths += (path for path in (directory / text).glob("*") if path.suffix in _DATA_SUFFIXES)
    return {path.resolve(): f"{text}/{path.name}" for path in paths if path.is_file()}


def _list_parents(name: str) -> tuple[str, ...]:
    parts = name.split(".")
    return tuple(".".join(parts[:length]) for length in range(1, len(parts)))


def _find_spec(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this never imports a parent package."""
    parent_name = name.rpartition(".")[0]
    with suppress(ImportError, ValueError, KeyError):
        if not parent_name:
            return importlib.util.find_spec(name)
        if (parent := _find_spec(parent_name)) and parent.submodule_search_locations:
            return PathFinder.find_spec(name, list(parent.submodule_search_locations))
    return None


def _get_change_time_ns(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_ctime_ns
    return 0


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
