"""Find the local modules and data files that a plugin depends on."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

_SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share", "/System", "/Library")
_INSTALLATION_DIRECTORIES = ("site-packages", "dist-packages", "__pycache__", ".egg-info", ".dist-info")
_recorded_paths: list[set[str]] = []  # One set per active `record_opened_files` block.


@functools.cache
def _hash_file(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, which is read again only after it changes."""
    status = path.stat()
    return _hash_file(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.cache
def _list_library_directories() -> list[Path]:
    installed = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    names = (*installed, *site.getsitepackages(), site.getusersitepackages(), *_SYSTEM_DIRECTORIES)
    return [Path(__file__).resolve().parents[1], *(Path(name).resolve() for name in names)]


def is_user_file(path: Path) -> bool:
    """Return whether `path` is a regular file outside rayprh, installed libraries and the system."""
    try:
        resolved = path.resolve()
        is_installed = any(name.endswith(_INSTALLATION_DIRECTORIES) for name in resolved.parts)
        in_library = is_installed or any(map(resolved.is_relative_to, _list_library_directories()))
        return not in_library and resolved.is_file()
    except (OSError, ValueError):
        return False


def _find_module_file(name: str, directory: Path) -> Path | None:
    """Locate the source of the module `name` without importing it. `directory` is searched last."""
    package, *submodules = name.split(".")
    roots = [directory / package]
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(package)) and package not in sys.stdlib_module_names:
            locations = spec.submodule_search_locations or [str(Path(spec.origin or "/none").with_suffix(""))]
            # A plugin loaded earlier may have imported a module of this name from its directory.
            roots.insert(len(roots) * (package in sys.modules), Path(next(iter(locations))))
    bases = (root.joinpath(*submodules) for root in roots)
    candidates = (path for base in bases for path in (base / "__init__.py", base.with_suffix(".py")))
    return next((path for path in candidates if path.is_file()), None)


def _iterate_imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _iterate_named_files(tree: ast.AST, directory: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and "." in node.value:
            with contextlib.suppress(RuntimeError, ValueError):  # "~" followed by an unknown user.
                path = Path(node.value).expanduser()
                yield from filter(is_user_file, (directory / path, path))


def scan_source(code: str, directory: Path) -> tuple[dict[str, Path], set[Path]]:
    """Find what the source `code` of a file in `directory` refers to, without running it.

    Returns:
        The local modules that it imports, directly or not, by name; and the existing files that
        their string literals name, which covers readers implemented outside Python.
    """
    modules: dict[str, Path] = {}
    named_files: set[Path] = set()
    queue, visited = [(ast.parse(code), "", directory)], {"rayprh"}
    while queue:
        tree, package, source_directory = queue.pop()
        named_files.update(_iterate_named_files(tree, source_directory))
        for imported in _iterate_imported_names(tree, package):
            components = imported.split(".")
            for name in (".".join(components[: index + 1]) for index in range(len(components))):
                if name not in visited and components[0] != "rayprh":
                    visited.add(name)
                    if (path := _find_module_file(name, directory)) and is_user_file(path):
                        modules[name] = path
                        parent = name if path.name == "__init__.py" else name.rpartition(".")[0]
                        queue.append((ast.parse(path.read_bytes(), path), parent, path.parent))
    return modules, named_files


def _is_called_by_plugin(frame: FrameType | None) -> bool:
    """Return whether `frame` runs for the plugin, and not for a library's import or another thread.

    A library is imported once per process, so the files that it opens then would make keys unstable.
    """
    while frame and Path(frame.f_code.co_filename).parent != Path(__file__).parent:
        if frame.f_code.co_name == "<module>":
            return is_user_file(Path(frame.f_code.co_filename))
        frame = frame.f_back
    return frame is not None


def _record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _recorded_paths and event == "open":
        path, _, flags = arguments
        is_read = not isinstance(path, int) and flags & os.O_ACCMODE == os.O_RDONLY
        if is_read and _is_called_by_plugin(sys._getframe(1)):
            _recorded_paths[-1].add(os.fsdecode(path))


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open_event)


@contextlib.contextmanager
def record_opened_files(directory: Path) -> Iterator[set[Path]]:
    """Yield a set that, when the block ends, contains the user's files that Python opened for reading.

    Libraries store caches and credentials in the hidden entries of the home directory, so those are
    excluded, unless they are under the plugin's `directory`.
    """
    _install_audit_hook()
    files: set[Path] = set()
    names: set[str] = set()
    _recorded_paths.append(names)
    try:
        yield files
    finally:
        _recorded_paths.pop()
    home = Path.home()
    for path in filter(is_user_file, (Path(name).absolute() for name in names)):
        is_hidden = any(name.startswith(".") for name in path.resolve().parts)
        is_in_plugin_directory = directory != home and path.is_relative_to(directory)
        if path.suffix not in (".py", ".pyc") and (is_in_plugin_directory or not is_hidden):
            files.add(path)
