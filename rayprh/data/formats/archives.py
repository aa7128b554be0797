"""HDF5, NPZ and Zarr containers as mappings from paths to arrays that are read one slice at a time."""

import contextlib
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from rayprh.data.formats.array_groups import LazyArrays
from rayprh.data.formats.base import BLOCK_BYTES, MAX_READ_BYTES, translate_read_errors
from rayprh.errors import InputError

ARCHIVE_SUFFIXES = (".h5", ".hdf5", ".hdf", ".npz", ".zarr", ".zarr.zip")
_ZARR_GROUP_FILES = (".zgroup", "zarr.json")
_CHUNK_CACHE_BYTES = 1 << 26  # An HDF5 chunk that spans several episodes is decompressed once.


class NpyArray:
    """The array in the seekable NPY `file`. Unlike `np.load`, it reads only the requested rows."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        if np.lib.format.read_magic(file) == (1, 0):
            header = np.lib.format.read_array_header_1_0(file)
        else:
            header = np.lib.format.read_array_header_2_0(file)
        self.shape, self._is_fortran, self.dtype = header
        self.is_pickled = self.dtype.hasobject
        self._data_offset = file.tell()
        self._fortran_array: np.ndarray | None = None

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        """Return [rows] or [episode, rows]. Seeking backward restarts the decompression of an NPZ member."""
        if self._is_fortran:  # Rows are not contiguous.
            if self._fortran_array is None:
                if math.prod(self.shape) * self.dtype.itemsize > MAX_READ_BYTES:
                    raise InputError(
                        f"{self._file.name} is in Fortran order and over 1 GiB; save it in C order"
                    )
                self._file.seek(0)
                self._fortran_array = np.lib.format.read_array(self._file, allow_pickle=False)
            return self._fortran_array[index]
        *episode, rows = index
        row_shape = self.shape[len(index) :]
        row_bytes, row_count = math.prod(row_shape) * self.dtype.itemsize, rows.stop - rows.start
        first_row = rows.start + (episode[0] * self.shape[1] if episode else 0)
        self._file.seek(self._data_offset + first_row * row_bytes)
        return np.frombuffer(self._file.read(row_count * row_bytes), self.dtype).reshape(
            row_count, *row_shape
        )


class BufferedArray:
    """An array that reads aligned blocks of `block_rows` rows and caches the last one.

    `read_rows(start, stop)` returns rows of the first axis. Without the cache, a compressed chunk would
    be decoded once for each episode in it.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: Any, block_rows: int, read_rows: Callable[[int, int], np.ndarray]
    ) -> None:
        self.shape, self.dtype, self._block_rows, self._read_rows = shape, dtype, block_rows, read_rows
        self._block_start, self._block = -1, np.empty(0)

    def _get_block(self, start: int) -> np.ndarray:
        if start != self._block_start:
            self._block_start, self._block = -1, np.empty(0)  # Frees the previous block first.
            self._block = self._read_rows(start, min(start + self._block_rows, self.shape[0]))
            self._block_start = start
        return self._block

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        if len(index) == 2:
            block_index, row = divmod(index[0], self._block_rows)
            return self._get_block(block_index * self._block_rows)[row, index[1]]
        start, stop = index[0].start, index[0].stop
        block_starts = range(start - start % self._block_rows, stop, self._block_rows)
        return np.concatenate(
            [self._get_block(row)[max(0, start - row) : stop - row] for row in block_starts]
        )


@contextlib.contextmanager
def _open_npz(path: Path, verify: bool) -> Iterator[Mapping[str, Any]]:
    with zipfile.ZipFile(path) as archive:
        if verify and (corrupt_member := archive.testzip()):
            raise InputError(f"{path}: {corrupt_member} fails its checksum")
        paths = (name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy"))
        yield LazyArrays(paths, lambda name: NpyArray(archive.open(f"{name}.npy")))


@contextlib.contextmanager
def _open_hdf5(path: Path) -> Iterator[Mapping[str, Any]]:
    import h5py
    import hdf5plugin  # noqa: F401  Registers Blosc, LZ4, Zstandard and other filters.

    with h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES) as file:
        paths: list[str] = []
        file.visititems(lambda name, item: paths.append(name) if getattr(item, "shape", None) else None)
        yield LazyArrays(paths, file.__getitem__)


def _wrap_zarr_array(array: Any) -> Any:
    metadata = array.metadata.to_dict()
    if "pickle" in json.dumps(
        [metadata.get(key) for key in ("codecs", "filters", "compressor")], default=str
    ):
        raise InputError(f"the Zarr array {array.path} uses the pickle codec; save it as a numeric array")
    row_bytes = max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
    if (chunk_bytes := array.chunks[0] * row_bytes) > MAX_READ_BYTES:
        return array
    block_rows = array.chunks[0] * max(1, min(BLOCK_BYTES // 8 // chunk_bytes, 1024 // array.chunks[0]))
    return BufferedArray(array.shape, array.dtype, block_rows, lambda start, stop: array[start:stop])


@contextlib.contextmanager
def _open_zarr(path: Path) -> Iterator[Mapping[str, Any]]:
    import zarr

    root = "" if path.is_dir() else _find_zarr_root(path)
    store = zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path)
    with store:
        group = zarr.open_group(store, path=root, mode="r")
        members = sorted(group.members(max_depth=None), key=lambda member: member[0])
        arrays = {name: item for name, item in members if isinstance(item, zarr.Array) and item.shape}
        yield LazyArrays(arrays, lambda name: _wrap_zarr_array(arrays[name]))


def _find_zarr_root(path: Path) -> str | None:
    """Return the outermost Zarr group in the ZIP file `path`, or None if it has none."""
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = [name.rpartition("/") for name in archive.namelist()]
    return min((parent for parent, _, name in members if name in _ZARR_GROUP_FILES), key=len, default=None)


def is_archive(path: Path) -> bool:
    """Return whether `path` is an HDF5 or NPZ file, or a Zarr group as a directory or ZIP file."""
    if path.is_dir():
        return any((path / name).is_file() for name in _ZARR_GROUP_FILES)
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def is_zipped_zarr(path: Path) -> bool:
    """Return whether `path` is a ZIP file with a Zarr group at any depth."""
    return path.suffix.lower() == ".zip" and _find_zarr_root(path) is not None


@contextlib.contextmanager
def open_archive(path: Path, origin: object, verify: bool = True) -> Iterator[Mapping[str, Any]]:
    """Yield the arrays of an HDF5, NPZ or Zarr container by path.

    Args:
        path: The container.
        origin: Its name in messages.
        verify: Whether to test an NPZ file's checksums, which reading by slices skips.

    Raises:
        InputError: The container is missing or corrupt.
    """
    if path.is_dir() or path.suffix.lower() == ".zip":
        archive = _open_zarr(path)
    else:
        archive = _open_npz(path, verify) if path.suffix.lower() == ".npz" else _open_hdf5(path)
    with translate_read_errors(origin), archive as arrays:
        yield arrays
