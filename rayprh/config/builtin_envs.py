"""Default settings of the built-in environments."""

import re
from typing import Any

DEFAULT_DATA_POLICY = "default"
# One plan in the DINO-WM benchmark: a horizon of 5 at a frameskip of 5.
DEFAULT_GOAL_STEPS = 25

# A simulator step is a whole push and takes milliseconds, so the oracle uses few rollouts.
_TABLETOP_DEFAULTS = {
    "episodes": 1000,
    "steps": 20,
    "history": 1,
    "frameskip": 1,
    "alpha": 0.0,
    "oracle": {"name": "fast", "candidates": 20, "iterations": 3, "elites": 3},
}
BUILTIN_ENVS: dict[str, dict[str, Any]] = {
    "wall": {"episodes": 1920, "steps": 50, "history": 1, "frameskip": 5, "alpha": 1.0},
    "pointmaze": {"episodes": 2000, "steps": 100, "history": 3, "frameskip": 5, "alpha": 0.0},
    "pusht": {"episodes": 18500, "steps": 125, "history": 3, "frameskip": 5, "alpha": 1.0},
    "rope": _TABLETOP_DEFAULTS,
    "granular": _TABLETOP_DEFAULTS,
    "reacher": {"episodes": 3000, "steps": 100, "history": 1, "frameskip": 5, "alpha": 10.0},
}
# Every other environment has only DEFAULT_DATA_POLICY.
DATA_POLICIES = {
    "pusht": (DEFAULT_DATA_POLICY, "goal_directed"),
    "rope": (DEFAULT_DATA_POLICY, "with_misses"),
    "granular": (DEFAULT_DATA_POLICY, "with_misses"),
}
# Their goals do not come from held-out episodes, so `goal_steps` does not apply.
ENVS_WITH_SAMPLED_GOALS = ("wall", "pointmaze", "rope", "granular")
ENVS_WITH_PROPRIO_CONTROLLER = ("wall", "pointmaze", "pusht", "reacher")

_GYMNASIUM_ID_PATTERN = re.compile(r"([\w.]+:)?([\w-]+/)?[\w.-]+-v\d+")


def is_gymnasium_id(name: str) -> bool:
    """Return whether `name` has the form [MODULE:][NAMESPACE/]NAME-vVERSION."""
    return _GYMNASIUM_ID_PATTERN.fullmatch(name) is not None
