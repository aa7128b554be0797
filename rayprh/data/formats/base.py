"""The `DatasetFormat` protocol, and the records that a format returns to the importer.

Shapes: L steps of an episode, H x W pixels, C channels.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from rayprh.errors import InputError, RayprhError

MAX_EPISODE_STEPS = 100_000
MAX_VECTOR_DIM = 16_384  # Of an action, a proprio vector or a state.
MAX_MAGNITUDE = 1e15  # Its square is finite in float32.
MAX_READ_BYTES = 1 << 30
BLOCK_BYTES = 1 << 24

type Split = Literal["train", "val", "test", "unlisted"]

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


@dataclass(frozen=True)
class ReadOptions:
    """The options of `rayprh import` that affect how a source is read.

    Attributes:
        keys: ROLE=ARRAY selections.
        action_offset: The action that follows observation t is in row t + `action_offset`.
        can_render: Whether a simulator is available to render the frames of a source that has none.
    """

    keys: Sequence[str] = ()
    action_offset: int = 0
    can_render: bool = False


class FrameSource(NamedTuple):
    """An episode's frames. `read_blocks` yields (n, H, W, C) or (n, C, H, W) arrays of any numeric dtype."""

    origin: str
    read_blocks: Callable[[], Iterator[np.ndarray]]


class RawEpisode(NamedTuple):
    """An episode as a format reads it: L rows of each column, with vectors as finite float64.

    `frames` is readable only until the next episode is requested; None means "render from `states`".
    `origin` names the file and episode in messages. `split` is None if the source assigns none.
    """

    origin: str
    frames: FrameSource | None
    actions: np.ndarray
    proprio: np.ndarray | None
    states: np.ndarray | None
    split: Split | None = None


@dataclass(frozen=True)
class SourceDataset:
    """A dataset in an external format.

    Attributes:
        name: The default name of the import.
        iterate_episodes: Starts a pass over the episodes, always in the same order.
        notes: Messages that describe how the files were interpreted; complete after one pass.
        env: The built-in environment that the format implies.
        incompatibility_reason: Why the simulator of `env` cannot reproduce the data, if detected on opening.
        is_split_fixed: Whether `--held-out` must not replace the stored split.
    """

    name: str
    iterate_episodes: Callable[[], Iterator[RawEpisode]]
    notes: Sequence[str]
    env: str | None = None
    incompatibility_reason: str | None = None
    is_split_fixed: bool = False


class DatasetFormat(Protocol):
    """A module that reads one format. Register it in `rayprh.data.formats.registry.FORMATS`."""

    DESCRIPTION: str  # Completes "Expected ..." in the message for an unrecognized source.

    def open_dataset(self, source: Path, options: ReadOptions, /) -> SourceDataset | None:
        """Return the dataset at `source`, or None if it is in another format.

        Raises:
            InputError: `source` is in this format but invalid, or an option does not apply to it.
        """


@contextlib.contextmanager
def translate_read_errors(origin: object) -> Iterator[None]:
    """Convert any exception from a format's library into an `InputError` that names `origin`."""
    try:
        yield
    except RayprhError:
        raise
    except FileNotFoundError:
        raise InputError(f"{origin} is missing") from None
    except Exception as error:
        message = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"cannot read {origin}, which may be truncated or corrupt: {message}") from error


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows of an array that is read on demand.

    Attributes:
        origin: The file, episode and array, for messages.
        array: Has `shape` and `dtype`, and is indexed by `(*prefix, slice)`.
        length: The number of rows.
        start: The index of the first row.
        prefix: The episode's index in a padded array; otherwise empty.
    """

    origin: str
    array: Any
    length: int
    start: int = 0
    prefix: tuple[int, ...] = ()

    @property
    def _row_size(self) -> int:
        return math.prod(self.array.shape[len(self.prefix) + 1 :])

    def _read(self, start: int, stop: int) -> np.ndarray:
        if self.array.dtype.kind not in "biuf":
            raise InputError(f"{self.origin} contains {self.array.dtype}, not numbers")
        if (stop - start) * self._row_size * self.array.dtype.itemsize > MAX_READ_BYTES:
            raise InputError(f"{self.origin} is larger than the limit of 1 GiB for one read")
        with translate_read_errors(self.origin):
            return np.asarray(self.array[(*self.prefix, slice(self.start + start, self.start + stop))])

    def read_blocks(self) -> Iterator[np.ndarray]:
        """Yield the rows in blocks of about `BLOCK_BYTES`."""
        row_count = max(1, BLOCK_BYTES // max(1, self._row_size * self.array.dtype.itemsize))
        for start in range(0, self.length, row_count):
            yield self._read(start, min(start + row_count, self.length))

    def read_vectors(self) -> np.ndarray:
        """Return the flattened rows as float64 (length, dim). Raises `InputError` above a size limit."""
        if not 1 <= self.length <= MAX_EPISODE_STEPS:
            raise InputError(
                f"{self.origin} has {max(0, self.length):,} steps; the limits are 1 and {MAX_EPISODE_STEPS:,}"
            )
        if not 1 <= (dim := self._row_size) <= MAX_VECTOR_DIM:
            raise InputError(
                f"{self.origin} has {dim:,} values per step; the limits are 1 and {MAX_VECTOR_DIM:,}"
            )
        return self._read(0, self.length).reshape(self.length, dim).astype(np.float64)


def require_finite(vectors: np.ndarray, origin: str, hint: str = "") -> np.ndarray:
    """Return `vectors` (L, dim). Raises `InputError`, ending in `hint`, for NaN or too large a value."""
    if not (is_valid := np.abs(vectors) <= MAX_MAGNITUDE).all():
        step, column = np.argwhere(~is_valid)[0]
        value = "NaN" if np.isnan(vectors[step, column]) else vectors[step, column]
        raise InputError(f"{origin} contains {value} at step {step}{hint}")
    return vectors


def convert_to_integers(values: Any, origin: str) -> np.ndarray:
    """Return lengths or row indices as int64 (N,). Raises `InputError` for any other values."""
    numbers = np.asarray(values)
    is_list = numbers.ndim >= 1 and numbers.size == len(numbers) > 0 and numbers.dtype.kind in "iuf"
    if not is_list or not (np.abs(numbers) <= MAX_MAGNITUDE).all() or (numbers % 1).any():
        raise InputError(f"{origin} must be a list of integers")
    return numbers.ravel().astype(np.int64)


def compute_natural_sort_key(name: object) -> list[Any]:
    """Return a sort key that orders episode_2 before episode_10."""
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", str(name)))]


def list_directory(directory: Path) -> list[Path]:
    """Return the entries in natural order, without hidden ones such as macOS's "._" files."""
    entries = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(entries, key=lambda path: compute_natural_sort_key(path.name))


def get_default_name(source: Path) -> str:
    """Return the name of `source` without its format's suffixes."""
    name = source.resolve().name if source.is_dir() else source.stem
    return name.removesuffix(".zarr").removesuffix(".lance") or name
