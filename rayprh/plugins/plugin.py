"""Resolve a FILE.py:NAME reference, and load it again in any process."""

import contextlib
import hashlib
import json
import sys
import tokenize
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from rayprh.errors import InputError, RayprhError
from rayprh.plugins.dependencies import compute_file_digest, record_opened_files, scan_source
from rayprh.timeouts import limit_duration

_imported_digests: dict[str, str] = {}  # Local module name -> digest of the version in `sys.modules`.
_files_read_at_import: dict[str, set[Path]] = {}  # By the name of the plugin's module.


class Dependency(NamedTuple):
    """A file that a plugin imports or reads."""

    path: str
    digest: str
    module: str = ""  # Empty for a data file.

    @property
    def import_root(self) -> Path:
        """The `sys.path` entry from which the module is imported."""
        path = Path(self.path)
        return path.parents[self.module.count(".") + (path.name == "__init__.py")]


class Plugin(BaseModel, frozen=True):
    """A user's class or function. It can be a field of a job spec: the key hashes `name` and `digest`.

    Attributes:
        name: The attribute that the file defines.
        digest: The hash of `code`, `dependencies` and `weights_digest`; that of `code` alone
            if the plugin has neither.
        code: The file's source code, which is serialized to the workers.
        path: The file's path on the driver, which is the module's `__file__`.
        dependencies: Local modules and data files. Every worker verifies them.
        weights_digest: The hash of a new instance's `state_dict()`, or empty.
    """

    name: str
    digest: str
    code: str = Field(exclude=True, repr=False)
    path: str = Field(exclude=True)
    dependencies: tuple[Dependency, ...] = Field((), exclude=True)
    weights_digest: str = Field("", exclude=True)

    @property
    def dependency_digest(self) -> str:
        """`digest`, or empty if `code` alone determines the plugin's behavior."""
        return self.digest if self.dependencies or self.weights_digest else ""

    def __str__(self) -> str:
        return f"{Path(self.path).name}:{self.name}"

    def _verify_dependencies(self) -> None:
        for path, digest, _ in self.dependencies:
            if not Path(path).is_file():
                raise InputError(f"{self} requires {path}, which is missing on this node")
            if compute_file_digest(Path(path)) != digest:
                raise RayprhError(f"{path} changed after the run started, and {self} uses it; run again")

    def _execute_module(self) -> types.ModuleType:
        identity = json.dumps([self.code, self.path, self.dependencies])
        module_name = f"rayprh_plugin_{_hash_text(identity)[:16]}"
        modules = [dependency for dependency in self.dependencies if dependency.module]
        if any(_imported_digests.get(item.module, "") != item.digest for item in modules):
            for item in modules:
                sys.modules.pop(item.module, None)
                _imported_digests[item.module] = item.digest
        for root in map(str, {item.import_root for item in modules}):
            sys.path[:] = [root, *(entry for entry in sys.path if entry != root)]
            sys.path_importer_cache.pop(root, None)
        if module_name not in sys.modules:
            module = sys.modules[module_name] = types.ModuleType(module_name)
            module.__file__ = self.path
            # Bytecode is validated by size and mtime in seconds, so it can be stale after an edit.
            previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
            try:
                with record_opened_files(Path(self.path).parent) as files:
                    exec(compile(self.code, self.path, "exec"), module.__dict__)
                _files_read_at_import[module_name] = files
            except BaseException as error:
                del sys.modules[module_name]
                if not isinstance(error, Exception):
                    raise
                raise InputError(f"{self.path} failed to import: {type(error).__name__}: {error}") from error
            finally:
                sys.dont_write_bytecode = previous_setting
        return sys.modules[module_name]

    def load(self) -> Any:
        """Return the class or function. The file is executed once per process.

        Raises:
            InputError: The file fails to import or lacks `name`, or a dependency is missing.
            RayprhError: A dependency has changed since `resolve_plugin`.
        """
        self._verify_dependencies()
        if not hasattr(module := self._execute_module(), self.name):
            raise InputError(f"{self.path} defines no {self.name!r}")
        return getattr(module, self.name)

    def instantiate(self) -> Any:
        """Return a new instance, constructed with no arguments and a fixed torch seed.

        Raises:
            RayprhError: As `load`, or the instance's weights have changed since `resolve_plugin`.
        """
        instance = self._construct()
        self._verify_dependencies()
        if self.weights_digest and _hash_weights(instance) != self.weights_digest:
            raise RayprhError(
                f"the weights of {self} differ from those at the start of the run; run again, "
                "and construct them deterministically"
            )
        return instance

    def _construct(self) -> Any:
        factory = self.load()
        try:
            with _fix_torch_seed():
                return factory()
        except RayprhError:
            raise
        except Exception as error:
            raise InputError(f"cannot construct {self}: {type(error).__name__}: {error}") from error


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@contextlib.contextmanager
def _fix_torch_seed() -> Iterator[None]:
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield


def _hash_weights(instance: Any) -> str:
    if (torch := sys.modules.get("torch")) is None or not isinstance(instance, torch.nn.Module):
        return ""
    digest, tensors = hashlib.sha256(), dict(instance.named_parameters()) | dict(instance.named_buffers())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest() if tensors else ""


def resolve_plugin(reference: str, directory: Path = Path(), instantiate: bool = True) -> Plugin:
    """Pin FILE.py:NAME to its source, local imports, data files and weights.

    Args:
        reference: The file's path, relative to `directory`, and the attribute's name.
        directory: The base of a relative path.
        instantiate: Construct one instance with no arguments, to find its weights and the files
            that it reads. Pass False for a class that requires arguments.

    Raises:
        InputError: The file cannot be read or imported, or construction fails or times out.
    """
    file_name, _, name = reference.rpartition(":")
    path = (directory / Path(file_name).expanduser()).absolute()
    try:
        with tokenize.open(path) as file:
            code = file.read()
        modules, data_files = scan_source(code, path.parent)
    except SyntaxError as error:
        raise InputError(f"{file_name} failed to import: SyntaxError: {error}") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {file_name}: {error}") from None

    def build_plugin(weights_digest: str = "") -> Plugin:
        files = {file.resolve(): "" for file in data_files if file.suffix != ".py"}
        files |= {file.absolute(): module for module, file in modules.items()}
        dependencies = [
            Dependency(str(file), compute_file_digest(file), files[file]) for file in sorted(files)
        ]
        # The digest excludes paths, so a copy of the project has the same keys.
        contents = sorted((item.module or Path(item.path).name, item.digest) for item in dependencies)
        is_self_contained = not (contents or weights_digest)
        digest = _hash_text(code if is_self_contained else json.dumps([code, contents, weights_digest]))
        return Plugin(
            name=name,
            digest=digest,
            code=code,
            path=str(path),
            dependencies=tuple(dependencies),
            weights_digest=weights_digest,
        )

    with limit_duration(f"loading {reference}"):
        (plugin := build_plugin()).load()
        data_files |= _files_read_at_import[plugin._execute_module().__name__]
        with record_opened_files(path.parent) as opened_files:
            instance = build_plugin()._construct() if instantiate else None
    data_files |= opened_files
    return build_plugin(_hash_weights(instance))
