"""LeRobot datasets, versions 2 and 3: Parquet files, with cameras as videos or as embedded images.

Version 2 has one file per episode. Version 3 concatenates episodes, and lists their files and timestamps
in meta/episodes/.
"""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayprh.data.formats.array_groups import ArrayGroup, LazyArrays, build_source_dataset
from rayprh.data.formats.array_keys import ROLE_NAMES, ArrayKeys
from rayprh.data.formats.arrow_columns import convert_column
from rayprh.data.formats.base import (
    SPLIT_NAMES,
    ReadOptions,
    SourceDataset,
    Split,
    compute_natural_sort_key,
    get_default_name,
    translate_read_errors,
)
from rayprh.data.formats.media import VideoArray, read_video_shape
from rayprh.errors import InputError

DESCRIPTION = "a LeRobot v2 or v3 dataset"
_DEFAULT_NAMES = {
    "proprio": ("observation.state", "state", *ROLE_NAMES["proprio"]),
    "states": ("observation.environment_state",),
    "ends": (),
    "lengths": (),
    "episode": (),
}


class _LeRobotReader:
    """Lists the arrays of each episode of the dataset at `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        with translate_read_errors(path := root / "meta" / "info.json"):
            self._info = json.loads(path.read_bytes())
            version = str(self._info["codebase_version"])
            self._dtypes = {name: feature["dtype"] for name, feature in self._info["features"].items()}
            self._splits = {
                SPLIT_NAMES[name]: range(*map(int, text.split(":")))
                for name, text in (self._info.get("splits") or {}).items()
                if name in SPLIT_NAMES
            }
        if not version.startswith(("v2.", "v3.")):
            raise InputError(f"{path} has codebase_version {version}; convert the dataset to v2 or v3")
        self._is_version_3 = version.startswith("v3.")
        self._read_video_shape = functools.cache(read_video_shape)
        self._current_file: Path | None = None
        self._columns: dict[str, pa.ChunkedArray] = {}

    def _iterate_records(self) -> Iterator[dict[str, Any]]:
        """Yield each episode's metadata."""
        if not self._is_version_3:
            with (
                translate_read_errors(path := self._root / "meta" / "episodes.jsonl"),
                path.open("rb") as file,
            ):
                yield from (json.loads(line) for line in file if line.strip())
            return
        directory = self._root / "meta" / "episodes"
        if not (paths := sorted(directory.glob("*/[!.]*.parquet"), key=compute_natural_sort_key)):
            raise InputError(f"{directory} has no Parquet files; download the whole dataset")
        for path in paths:
            with translate_read_errors(path), pq.ParquetFile(path) as table:
                names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
                for batch in table.iter_batches(1024, columns=names):
                    yield from batch.to_pylist()

    def _get_path(self, record: dict[str, Any], video_key: str | None = None) -> Path:
        if self._is_version_3:
            prefix = f"videos/{video_key}" if video_key else "data"
            fields = {name: record[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        else:
            index = record["episode_index"]
            fields = {"episode_index": index, "episode_chunk": index // self._info["chunks_size"]}
        return self._root / self._info["video_path" if video_key else "data_path"].format(
            video_key=video_key, **fields
        )

    def _read_column(self, file: Path, name: str) -> pa.ChunkedArray:
        """Return a whole column. The columns of the most recent file are cached."""
        if file != self._current_file:
            self._current_file, self._columns = file, {}
        if name not in self._columns:
            with translate_read_errors(file), pq.ParquetFile(file) as table:
                self._columns[name] = table.read([name], use_threads=False)[name]
        return self._columns[name]

    def _open_array(self, record: dict[str, Any], rows: np.ndarray, name: str) -> Any:
        if self._dtypes[name] != "video":
            column = self._read_column(self._get_path(record), name)
            return convert_column(column[rows[0] : rows[-1] + 1].take(rows - rows[0]))
        path = self._get_path(record, name)
        if not self._is_version_3:
            return VideoArray(path)
        shape = (len(rows), *self._read_video_shape(path)[1:])
        return VideoArray(path, shape, record[f"videos/{name}/from_timestamp"])

    def _get_split(self, index: int) -> Split | None:
        return next((split for split, indices in self._splits.items() if index in indices), "unlisted")

    def iterate_groups(self) -> Iterator[ArrayGroup]:
        """Yield one group per episode. Raises `InputError` if a file does not match the metadata."""
        for record in self._iterate_records():
            with translate_read_errors(self._root / "meta"):
                index, length, file = record["episode_index"], record["length"], self._get_path(record)
            rows = np.flatnonzero(self._read_column(file, "episode_index").to_numpy() == index)
            if len(rows) != length or not length:
                raise InputError(f"{file} has {len(rows)} rows of episode {index}, and meta/ gives {length}")
            arrays = LazyArrays(self._dtypes, functools.partial(self._open_array, record, rows))
            yield ArrayGroup(self._root, arrays, f"episode_index {index}", self._get_split(index))

    @property
    def cameras(self) -> list[str]:
        """The features that contain frames."""
        return [name for name, dtype in self._dtypes.items() if dtype in ("image", "video")]


def open_dataset(source: Path, options: ReadOptions) -> SourceDataset | None:
    """Implement `DatasetFormat.open_dataset`, for the directory that contains `meta/info.json`."""
    if not (source / "meta" / "info.json").is_file():
        return None
    reader = _LeRobotReader(source)
    keys = ArrayKeys(options.keys, _DEFAULT_NAMES | {"frames": [name.lower() for name in reader.cameras]})
    return build_source_dataset(get_default_name(source), reader.iterate_groups, keys, options)
