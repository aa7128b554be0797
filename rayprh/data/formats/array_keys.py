"""Find the array that has each role (frames, actions and so on) among the arrays of a source."""

from collections.abc import Iterable, Mapping, Sequence

from rayprh.config.base import format_suggestion
from rayprh.errors import InputError

ROLE_NAMES: Mapping[str, Sequence[str]] = {
    "frames": ("frames", "frame", "pixels", "images", "image", "img", "imgs", "rgb", "visual", "video"),
    "actions": ("actions", "action", "act", "acts", "controls"),
    "proprio": ("proprio", "proprios", "proprioception", "agent_pos"),
    "states": ("states", "state"),
    "ends": ("ends", "episode_ends"),
    "lengths": ("lengths", "length", "episode_lengths", "seq_lengths", "ep_len"),
    "episode": ("episode", "episode_index", "episode_idx", "episode_id", "episode_ids", "ep_idx"),
    "starts": ("starts", "episode_starts", "episode_start", "ep_offset", "is_first", "firsts"),
    "terminals": (
        *("terminals", "terminal", "terminations", "termination", "terminated", "dones", "done", "next.done"),
        *("timeouts", "timeout", "truncations", "truncation", "truncated", "is_last", "is_terminal"),
        "episode_end",
    ),
}
_REPEATABLE_ROLES = ("actions", "proprio", "states", "terminals")


class ArrayKeys:
    """The user's `--key` selections, and the default names of the other roles.

    Args:
        selections: ROLE=ARRAY strings. An empty ARRAY disables the role.
        default_names: Format-specific array names, which override those in `ROLE_NAMES`.

    Raises:
        InputError: A selection is malformed, or repeats a role that takes one array.
    """

    def __init__(
        self, selections: Iterable[str], default_names: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self._default_names = {**ROLE_NAMES, **(default_names or {})}
        self.selected: dict[str, list[str]] = {}
        for selection in selections:
            role, separator, name = (text.strip() for text in selection.lower().partition("="))
            if not separator or role not in ROLE_NAMES:
                raise InputError(
                    f"--key takes ROLE=ARRAY and got {selection!r}; {format_suggestion(role, ROLE_NAMES)}"
                )
            if role in self.selected and role not in _REPEATABLE_ROLES:
                raise InputError(f"--key {role}= is repeated; only {', '.join(_REPEATABLE_ROLES)} may be")
            self.selected.setdefault(role, []).extend(filter(None, [name.strip("/")]))

    def match_suffix(self, role: str, path: str) -> str | None:
        """Return the trailing components of `path` if they are a name for `role`."""
        for name in self.selected.get(role, self._default_names[role]):
            if f"/{path.lower()}".endswith(f"/{name}"):
                return path[-len(name) :]
        return None

    def find_paths(self, role: str, paths: Sequence[str], origin: str) -> list[str]:
        """Return the paths for `role`: one per selection, or those that have a default name.

        Raises:
            InputError: A selected array is absent, or several arrays match where one is required.
        """
        if role not in self.selected:
            matches = [path for path in paths if self.match_suffix(role, path)]
            return matches if role == "terminals" else select_unique_path(role, matches, origin)
        result = []
        for name in self.selected[role]:
            matches = (
                [path for path in paths if path.lower() == name]
                or [path for path in paths if path.lower().endswith(f"/{name}")]
                or [path for path in paths if path.lower().endswith(f".{name}")]
            )
            if not matches:
                raise build_missing_array_error(role, name, paths, origin)
            result += select_unique_path(role, matches, origin)
        return result


def select_unique_path(role: str, matches: list[str], origin: str) -> list[str]:
    """Return at most one of `matches`, preferring paths outside `next_*`. Raises `InputError` on a tie."""
    matches = [path for path in matches if "/next_" not in f"/{path.lower()}"] or matches
    if len(matches) > 1:
        raise InputError(
            f"{origin}: {' and '.join(matches)} could each be the {role}; "
            f"choose with --key {role}={matches[0]}"
        )
    return matches


def build_missing_array_error(role: str, name: str, paths: Sequence[str], origin: str) -> InputError:
    """Return the error for a source whose `paths` lack the array `name`, which `role` requires."""
    return InputError(
        f"{origin} has no {name} among its arrays ({', '.join(paths[:20]) or 'none'}); "
        f"select one with --key {role}=ARRAY"
    )
