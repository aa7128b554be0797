"""Divide named arrays into episodes. A format only has to list its arrays, as `ArrayGroup` records.

Shapes: N episodes, T padded length, L actions of one episode. Observations are frames, proprio and states.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rayprh.data.formats.array_keys import ArrayKeys, build_missing_array_error, select_unique_path
from rayprh.data.formats.base import (
    FrameSource,
    RawEpisode,
    ReadOptions,
    RowRange,
    SourceDataset,
    Split,
    require_finite,
    translate_read_errors,
)
from rayprh.data.formats.boundaries import compute_episode_lengths
from rayprh.data.formats.media import wrap_encoded_images
from rayprh.errors import InputError


class ArrayGroup(NamedTuple):
    """The arrays of one file, or of one episode.

    Attributes:
        origin: The file or directory, for messages.
        arrays: Objects with `shape`, `dtype` and indexing by a tuple that ends in a slice, by path.
        name: The episode's name, if the format stores one episode per group.
        split: The stored split of the group's episodes.
    """

    origin: object
    arrays: Mapping[str, Any]
    name: str | None = None
    split: Split | None = None


class LazyArrays(Mapping[str, Any]):
    """A mapping from `paths` to arrays that calls `open_array(path)` on each access."""

    def __init__(self, paths: Iterable[str], open_array: Callable[[str], Any]) -> None:
        self._paths, self._open_array = dict.fromkeys(paths), open_array

    def __getitem__(self, path: str) -> Any:
        if path not in self._paths:
            raise KeyError(path)
        return self._open_array(path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


class _EpisodeTable:
    """The arrays of one group by role, and the lengths of its episodes."""

    def __init__(self, group: ArrayGroup, keys: ArrayKeys, options: ReadOptions, origin: str) -> None:
        self._origin, self._action_offset, self._split = origin, options.action_offset, group.split
        arrays = LazyArrays(
            group.arrays, functools.cache(lambda path: wrap_encoded_images(group.arrays[path]))
        )
        paths = list(arrays)
        roles = {
            role: keys.find_paths(role, paths, origin) for role in ("actions", "frames", "proprio", "states")
        }
        if not roles["frames"] and "frames" not in keys.selected:
            # Cameras have arbitrary names, and "obs" may be a vector, so select by shape.
            cameras = [path for path in paths if len(arrays[path].shape) >= 4]
            roles["frames"] = select_unique_path("frames", cameras, origin)
        if not roles["frames"] and not (options.can_render and roles["states"]):
            error = build_missing_array_error("frames", "frames", paths, origin)
            raise InputError(f"{error}, or pass --world to render the states") if roles["states"] else error
        if not roles["actions"]:
            raise build_missing_array_error("actions", "actions", paths, origin)
        self.columns = {role: {path: arrays[path] for path in roles[role]} for role in roles if roles[role]}
        self._episode_axis = self._get_episode_axis()
        shape = (*self._episode_axis, self._count_rows(roles["actions"][0], arrays[roles["actions"][0]]))
        self.lengths, self.boundary_paths = compute_episode_lengths(
            arrays, keys, shape, origin, is_episode=group.name is not None
        )
        self.has_final_observation = self._detect_final_observation(shape[-1])

    def _get_episode_axis(self) -> tuple[int, ...]:
        """Return (N,) for padded arrays, and () for flat ones."""
        if "frames" not in self.columns:
            shape = next(iter(self.columns["actions"].values())).shape
            return shape[:1] if len(shape) == 3 else ()
        [(path, frames)] = self.columns["frames"].items()
        if len(frames.shape) not in (4, 5):
            raise InputError(
                f"{self._origin}: {path} has shape {frames.shape}; expected JPEG or PNG rows, "
                "(steps, H, W, C) "
                "or (steps, C, H, W), after an axis of episodes if padded"
            )
        return frames.shape[:-4]

    def _count_rows(self, path: str, array: Any) -> int:
        axis = len(self._episode_axis)
        if len(array.shape) <= axis or array.shape[:axis] != self._episode_axis:
            expected = f"({self._episode_axis[0]} episodes, steps, ...)" if axis else "(steps, ...)"
            raise InputError(f"{self._origin}: {path} has shape {array.shape}, not {expected}")
        return array.shape[axis]

    def _detect_final_observation(self, action_count: int) -> bool:
        """Return whether each episode also stores the observation after its last action."""
        row_counts = {
            (role, path): self._count_rows(path, array)
            for role, arrays in self.columns.items()
            for path, array in arrays.items()
        }
        for extra_rows in (0, 1 if self._episode_axis else len(self.lengths)):
            if all(
                n == action_count + extra_rows * (role != "actions") for (role, _), n in row_counts.items()
            ):
                return extra_rows > 0
        actual = ", ".join(f"{path} {count}" for (_, path), count in row_counts.items())
        raise InputError(
            f"{self._origin}: the lengths do not match ({actual}); "
            "an episode of L actions needs L or L + 1 rows in all other arrays"
        )

    def read_episode(self, index: int, first_action: int, origin: str) -> RawEpisode:
        """Return episode `index`, whose actions start at row `first_action` of flat arrays."""
        prefix, offset = (index,) if self._episode_axis else (), self._action_offset
        action_start = (0 if prefix else first_action) + max(0, offset)
        observation_start = (0 if prefix else first_action + index * self.has_final_observation) + max(
            0, -offset
        )
        length = int(self.lengths[index]) - abs(offset)

        def select_rows(role: str, start: int) -> list[RowRange]:
            arrays = self.columns.get(role, {}).items()
            return [RowRange(f"{origin}: {path}", array, length, start, prefix) for path, array in arrays]

        def read_observations(role: str) -> np.ndarray | None:
            ranges = select_rows(role, observation_start)
            return np.hstack([require_finite(r.read_vectors(), r.origin) for r in ranges]) if ranges else None

        actions = np.hstack([rows.read_vectors() for rows in select_rows("actions", action_start)])
        if length > 1 and np.isnan(actions[-1]).all():  # Padding: the last observation has no action.
            actions, length = actions[:-1], length - 1
        hint = "; if row t contains the action before observation t, pass --action-offset 1"
        require_finite(
            actions,
            f"{origin}: {', '.join(self.columns['actions'])}",
            hint if np.isnan(actions[0]).all() else "",
        )
        frames = next(
            (FrameSource(r.origin, r.read_blocks) for r in select_rows("frames", observation_start)), None
        )
        return RawEpisode(
            origin, frames, actions, read_observations("proprio"), read_observations("states"), self._split
        )

    def describe_arrays(self) -> str:
        """Return a message that names the arrays in use."""
        items = [
            f"{role} from "
            + " + ".join(getattr(array, "description", path) for path, array in arrays.items())
            for role, arrays in self.columns.items()
        ]
        if self.boundary_paths:
            items.append(f"episode boundaries from {' or '.join(self.boundary_paths)}")
        return f"Read {', '.join(items)}."


def build_source_dataset(
    name: str, iterate_groups: Callable[[], Iterable[ArrayGroup]], keys: ArrayKeys, options: ReadOptions
) -> SourceDataset:
    """Return the dataset called `name` whose episodes are those of the groups from `iterate_groups`."""
    notes: list[str] = []

    def iterate_episodes() -> Iterator[RawEpisode]:
        episode_index, has_final_observation = 0, None
        for group in iterate_groups():
            suffix = f" ({group.name})" if group.name else ""
            origin = (
                f"{group.origin}, episode {episode_index}{suffix}"
                if episode_index or suffix
                else str(group.origin)
            )
            with translate_read_errors(origin):
                table = _EpisodeTable(group, keys, options, origin)
            if has_final_observation is None:
                has_final_observation, notes[:] = table.has_final_observation, [table.describe_arrays()]
            if table.has_final_observation != has_final_observation:
                layouts = ("as many observations as actions", "one more observation than actions")
                raise InputError(
                    f"{origin}: the lengths do not match: it has {layouts[table.has_final_observation]}, "
                    f"but the first episode has {layouts[has_final_observation]}"
                )
            first_action = 0
            for index, length in enumerate(table.lengths.tolist()):
                yield table.read_episode(
                    index, first_action, f"{group.origin}, episode {episode_index}{suffix}"
                )
                episode_index, first_action = episode_index + 1, first_action + length

    return SourceDataset(name, iterate_episodes, notes)
