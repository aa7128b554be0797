"""Download and verify published demonstrations, which `replay` can reference without an import."""

import hashlib
import http.client
import tempfile
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rayprh.data.sharding import count_held_out
from rayprh.errors import InputError
from rayprh.store.partition_names import format_shard_name

if TYPE_CHECKING:
    import numpy as np

MAX_DOWNLOAD_BYTES = 1 << 28
TIMEOUT_SECONDS = 30
_HELD_OUT_FRACTION = 0.1


class Demonstrations(NamedTuple):
    """A published PushT replay buffer. The lengths let a study be planned before the download.

    Attributes:
        url: A ZIP file with a Zarr group.
        attribution: The attribution: authors and license.
        digests: The SHA-256 of each array's values as little-endian float32, by array name.
        lengths: The number of steps of each episode.
    """

    url: str
    attribution: str
    digests: Mapping[str, str]
    lengths: tuple[int, ...]

    @property
    def shard_lengths(self) -> dict[str, list[int]]:
        """The episode lengths of the one shard of each split. The last tenth is held out."""
        boundary = len(self.lengths) - count_held_out(len(self.lengths), _HELD_OUT_FRACTION)
        splits = {"train": self.lengths[:boundary], "val": self.lengths[boundary:]}
        return {format_shard_name(split, 0): list(lengths) for split, lengths in splits.items()}


_PUSHT_LENGTHS = (
    161, 118, 141, 159, 159, 157, 69, 169, 80, 134, 188, 149, 140, 125, 107, 153, 126, 102, 86, 75, 142,
    115, 109, 110, 98, 133, 158, 112, 107, 115, 84, 95, 148, 120, 142, 143, 142, 121, 186, 99, 139, 73,
    136, 118, 127, 152, 83, 109, 138, 83, 69, 73, 136, 173, 205, 106, 105, 83, 118, 122, 60, 150, 67,
    140, 103, 166, 67, 104, 90, 150, 186, 134, 148, 112, 118, 98, 89, 122, 176, 70, 117, 113, 94, 139,
    80, 111, 104, 115, 81, 138, 109, 101, 78, 64, 67, 107, 190, 111, 68, 82, 117, 92, 114, 141, 137, 75,
    126, 197, 112, 145, 131, 98, 71, 149, 165, 97, 178, 116, 102, 121, 65, 137, 119, 205, 148, 159, 171,
    141, 96, 156, 152, 183, 155, 131, 123, 103, 125, 92, 186, 105, 112, 186, 122, 146, 133, 167, 103,
    162, 78, 137, 113, 152, 154, 97, 99, 94, 90, 114, 105, 94, 147, 137, 161, 76, 126, 193, 105, 140,
    85, 134, 130, 115, 78, 131, 246, 146, 89, 127, 148, 155, 170, 107, 56, 139, 229, 64, 92, 145, 105,
    160, 204, 159, 185, 125, 95, 100, 105, 167, 125, 153, 167, 92, 167, 150, 133, 49,
)  # fmt: skip
DEMONSTRATIONS = {
    "pusht-demonstrations": Demonstrations(
        "https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip",
        "the PushT demonstrations of Diffusion Policy (Chi et al., 2023; MIT license)",
        {
            "state": "dcdc539bfdba9fc01cba8d2fe91cc580539ec046a88b0ffbe91be5511948d4dc",
            "action": "6691b085749144b8db1aede97a80fb380afd08953fcd03660b441d0ffe9d6a8f",
            "episode_ends": "b932cb3d4f38f1e824d3e2f3dd9ff3e7876de9697bf76362a77ce9ed7fa06cab",
        },
        _PUSHT_LENGTHS,
    )
}


def is_url(source: str) -> bool:
    """Return whether `source` is an HTTP or HTTPS URL rather than a path."""
    return source.lower().startswith(("http://", "https://"))


def _download_file(url: str, path: Path) -> Path:
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
            while block := response.read(1 << 20):
                file.write(block)
                if file.tell() > MAX_DOWNLOAD_BYTES:
                    raise InputError(f"{url} is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"cannot download {url}: {error}") from error
    return path


def read_demonstrations(demonstrations: Demonstrations, source: str) -> "dict[str, np.ndarray]":
    """Return the verified arrays by name, as float64 (rows, dim).

    Args:
        demonstrations: The expected contents.
        source: The URL of a ZIP file, or the path of a ZIP file, Zarr directory, NPZ or HDF5 file.

    Raises:
        InputError: The download fails, or an array is missing or has another digest.
    """
    from rayprh.data.formats.archives import open_archive
    from rayprh.data.formats.base import RowRange

    result = {}
    with tempfile.TemporaryDirectory(prefix="rayprh-") as directory:
        path = _download_file(source, Path(directory) / "download.zip") if is_url(source) else Path(source)
        with open_archive(path, source) as arrays:
            for name, expected in demonstrations.digests.items():
                matches = [arrays[key] for key in arrays if key.rpartition("/")[2] == name]
                if len(matches) != 1:
                    raise InputError(f"{source} has {len(matches)} arrays named {name}; expected 1")
                result[name] = RowRange(f"{source}: {name}", matches[0], matches[0].shape[0]).read_vectors()
                if (actual := hashlib.sha256(result[name].astype("<f4").tobytes()).hexdigest()) != expected:
                    raise InputError(f"{source}: {name} has SHA-256 {actual}; expected {expected}")
    return result
