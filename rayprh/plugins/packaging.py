"""Copy plugins, with the files that they require, into a directory that can be moved to another machine."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from rayprh.plugins.plugin import Plugin


def list_plugin_files(plugin: Plugin) -> dict[Path, Path]:
    """Return the source of each file of `plugin`, by its path relative to the plugin's directory.

    A data file that the code names by its absolute path is excluded: a copy would not be read.
    """
    path = Path(plugin.path)
    files = {Path(path.name): path}
    for dependency in plugin.dependencies:
        source = Path(dependency.path)
        if dependency.module:  # Modules in the plugin's directory are importable.
            files[source.relative_to(dependency.import_root)] = source
        elif dependency.path not in plugin.code:
            files[Path(os.path.relpath(source, path.parent.resolve()))] = source
    return files


def copy_files(files: Mapping[Path, Path], root: Path) -> Path:
    """Copy each source in `files` to its relative path, and return the base of those paths.

    The base is nested within `root` deeply enough for paths that contain `..`.
    """
    base = root.joinpath(*["_"] * max((path.parts.count("..") for path in files), default=0))
    base.mkdir(parents=True, exist_ok=True)
    for path, source in files.items():
        (base / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, base / path)
    return base
