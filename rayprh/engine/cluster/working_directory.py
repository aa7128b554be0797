"""Build a job's working directory: this package, the resolved sweep, and the files that it names."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayprh.config import Sweep
from rayprh.config.builtin_encoders import PLUGIN_PATTERN, is_path, parse_encoder
from rayprh.config.loading import expand_grid, format_sweep
from rayprh.errors import InputError
from rayprh.plugins import resolve_plugin
from rayprh.plugins.packaging import copy_files, list_plugin_files

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[2]
_MAX_BYTES = 500 << 20  # Ray's limit is 512 MiB.


def _iterate_plugin_references(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_plugin_references(item)
    elif isinstance(value, str) and PLUGIN_PATTERN.fullmatch(value):
        yield value


def _list_plugin_files(reference: str, base_directory: Path, instantiate: bool) -> dict[Path, Path]:
    """Return the source of each file that a plugin requires, by its path relative to the sweep."""
    path = Path(reference.rpartition(":")[0]).expanduser()
    if path.is_absolute():
        raise InputError(f"name {path} by a path relative to the sweep, so that a job can include it")
    files = list_plugin_files(resolve_plugin(reference, base_directory, instantiate))
    return {path.parent / relative_path: source for relative_path, source in files.items()}


def _list_required_files(sweep: Sweep, base_directory: Path) -> dict[Path, Path]:
    directories: set[str] = set()
    references: dict[str, bool] = {}
    for _, cell in expand_grid(sweep):
        settings = cell.model_dump(mode="json", exclude={"name"})
        without_arguments = {*cell.encoders, *(config.simulator for config in cell.worlds.values())}
        references |= {name: name in without_arguments for name in _iterate_plugin_references(settings)}
        directories |= {parse_encoder(name).source for name in cell.encoders} - references.keys()
    files: dict[Path, Path] = {}
    for reference, instantiate in references.items():
        files |= _list_plugin_files(reference, base_directory, instantiate)
    for directory in map(Path, filter(is_path, directories)):
        if not directory.expanduser().is_absolute():
            sources = filter(Path.is_file, (base_directory / directory).glob("*"))
            files |= {directory / source.name: source for source in sources}
    return files


def build_working_directory(sweep: Sweep, base_directory: Path, working_directory: Path) -> Path:
    """Fill `working_directory`, and return the relative path of the sweep file in it.

    Raises:
        InputError: A plugin has an absolute path, or the files exceed Ray's size limit.
    """
    files = _list_required_files(sweep, base_directory)
    if (size := sum(source.stat().st_size for source in files.values())) > _MAX_BYTES:
        raise InputError(
            f"the sweep names {size >> 20} MiB of files, and a job's limit is {_MAX_BYTES >> 20} MiB; "
            "put the weights on the hub, or on every node under an absolute path"
        )
    sweep_directory = copy_files(files, working_directory / "sweep")
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(_PACKAGE_DIRECTORY, working_directory / _PACKAGE_DIRECTORY.name, ignore=ignore)
    (sweep_directory / "sweep.yaml").write_text(format_sweep(sweep))
    return (sweep_directory / "sweep.yaml").relative_to(working_directory)
