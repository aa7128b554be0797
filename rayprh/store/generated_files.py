"""Replace a set of generated files without deleting or overwriting a file that the user wrote."""

import contextlib
import itertools
import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from rayprh.store.artifact import compute_digest
from rayprh.store.filesystem import write_atomically

_logger = logging.getLogger(__name__)


def _read_digests(manifest_path: Path) -> dict[str, list[str]] | None:
    with contextlib.suppress(FileNotFoundError, ValueError, AttributeError, TypeError):
        entries = json.loads(manifest_path.read_bytes()).items()
        return {
            name: list(digests)
            for name, digests in entries
            if not Path(name).is_absolute() and ".." not in Path(name).parts
        }
    return None


def _rename_user_file(path: Path) -> None:
    candidates = (path.with_stem(f"{path.stem}.user-{index}") for index in itertools.count(1))
    new_path = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
    _logger.warning("%s has contents that rayprh did not write; renamed it to %s", path, new_path.name)


def replace_generated_files(
    directory: Path, files: Mapping[str, bytes], manifest_name: str, unrecorded_names: Collection[str] = ()
) -> None:
    """Write `files` in order, and remove the files of the previous call that are not among them.

    A manifest records the digest of each generated file. A file that must be replaced or removed, but
    whose digest is not recorded, is renamed to STEM.user-N.SUFFIX. No other file is modified.

    Args:
        directory: The base of all relative paths.
        files: Contents by relative path.
        manifest_name: The manifest's relative path.
        unrecorded_names: The files that count as generated if there is no manifest.
    """
    manifest_path = directory / manifest_name
    if (recorded := _read_digests(manifest_path)) is None:
        paths = {name: directory / name for name in unrecorded_names}
        recorded = {
            name: [compute_digest(path.read_bytes())] for name, path in paths.items() if path.is_file()
        }
    digests = {name: [compute_digest(data)] for name, data in files.items()}
    # Recording both generations first lets the next call recognize every file after an interruption.
    merged_digests = {name: [*recorded.get(name, ()), *digests.get(name, ())] for name in recorded | digests}
    write_atomically(manifest_path, json.dumps(merged_digests).encode())
    for name in [*(name for name in recorded if name not in files), *files]:
        path = directory / name
        if path.exists() and (
            not path.is_file() or compute_digest(path.read_bytes()) not in merged_digests[name]
        ):
            _rename_user_file(path)
        if name in files:
            write_atomically(path, files[name])
        else:
            path.unlink(missing_ok=True)
    write_atomically(manifest_path, json.dumps(digests, indent=1).encode())
