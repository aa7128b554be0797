"""Environment and dataset settings."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rayprh.config.base import OmitFromKey, Spec, format_suggestion
from rayprh.config.builtin_encoders import PLUGIN_PATTERN
from rayprh.config.builtin_envs import (
    BUILTIN_ENVS,
    DATA_POLICIES,
    DEFAULT_DATA_POLICY,
    DEFAULT_GOAL_STEPS,
    ENVS_WITH_SAMPLED_GOALS,
    is_gymnasium_id,
)
from rayprh.config.names import Name, Names, normalize_name
from rayprh.config.planner import PlannerSpec
from rayprh.plugins import Plugin

DEFAULT_REPLAY_NOISE = 0.2
# Settings that have an effect only in an environment with a simulator.
SIMULATOR_SETTINGS = ("replans", "tasks", "oracle", "oracle_replans", "goal_steps")

_COLLECTION_DEFAULTS = {"episodes": 200, "steps": 50, "frame_stride": 1, "held_out": 0.1}
_REPLAY_SETTINGS = ("replay", "replay_noise", "replay_source")
# For each setting of an environment, the inherited settings that become obsolete when it is set.
_SUPERSEDED_SETTINGS = {
    "data": (*_COLLECTION_DEFAULTS, *_REPLAY_SETTINGS, "data_policy"),
    "replay": ("data", "data_policy", "replay_source"),
    "data_policy": ("data", *_REPLAY_SETTINGS),
}


class SimulatorSpec(Spec):
    """The identity of a simulator in cache keys."""

    name: str = Field(description="a built-in environment, a Gymnasium ID, or the class in `code`")
    code: str = Field("", repr=False)
    dependencies: Annotated[str, OmitFromKey(when="")] = Field(
        "", description="the plugin's dependency digest"
    )
    data_policy: Annotated[str | None, OmitFromKey(when=None)] = None
    plugin: Plugin | None = Field(None, exclude=True, repr=False)


class EnvConfig(Spec):
    """One entry of `worlds`.

    Episodes come from the simulator's data policy, from an imported dataset (`data`), or from noisy
    replays of one (`replay`). With `data` or `replay`, a size that is None means "as in the dataset".
    It stays None through serialization, so a default is distinguishable from an explicit setting.
    """

    simulator: Name | None = Field(None, description="a built-in environment, Gymnasium ID or FILE.py:CLASS")
    data: str | None = Field(None, description="an imported dataset that replaces collection")
    data_policy: str | None = Field(None, description="a named variant of the simulator's data policy")
    replay: str | None = Field(None, description="a dataset whose actions are replayed with noise")
    replay_noise: float | None = Field(None, ge=0, le=10, description="in action standard deviations")
    replay_source: str | None = Field(None, description="a local copy or mirror URL of the demonstrations")
    checkpoints: Names = Field((), description="imported DINO-WM checkpoints to evaluate with the encoders")
    episodes: int | None = Field(None, ge=2, le=1_000_000)
    steps: int | None = Field(None, ge=2, le=10_000)
    frame_stride: int | None = Field(None, ge=1, description="keep every n-th frame; must divide frameskip")
    held_out: float | None = Field(None, gt=0, lt=1)
    center_crop: bool = Field(False, description="crop non-square frames instead of resizing them whole")
    history: int = Field(1, ge=1, le=32)
    frameskip: int = Field(1, ge=1, le=100)
    alpha: float = Field(0.0, ge=0, description="weight of proprio in the planning cost")
    goal_steps: int = Field(DEFAULT_GOAL_STEPS, ge=1, le=10_000, description="steps from start to goal")
    horizon: int | None = Field(None, ge=1, le=100, description="overrides plan.horizon")
    replans: int | None = Field(None, ge=1, le=1000, description="overrides plan.replans")
    tasks: int | None = Field(None, ge=1, le=10_000, description="overrides plan.tasks")
    oracle: PlannerSpec | None = Field(
        None, description="planner on the true simulator; default: plan.planner"
    )
    oracle_replans: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, settings: Any) -> Any:
        """Add the built-in environment's defaults, without the sizes that a dataset determines."""
        if not isinstance(settings, dict):
            return settings
        defaults = _COLLECTION_DEFAULTS | BUILTIN_ENVS.get(normalize_name(str(settings.get("simulator"))), {})
        if settings.get("data"):
            defaults |= dict.fromkeys(_SUPERSEDED_SETTINGS["data"])
        elif settings.get("replay"):
            defaults |= dict.fromkeys(("steps", "held_out", "data_policy"))
            defaults["replay_noise"] = DEFAULT_REPLAY_NOISE
        nullable = (*_COLLECTION_DEFAULTS, "replay_noise")
        return defaults | {k: v for k, v in settings.items() if v is not None or k not in nullable}

    @model_validator(mode="after")
    def _validate_data_source(self) -> Self:
        if self.simulator is None and not self.data:
            raise ValueError("requires a simulator (FILE.py:CLASS) or imported data")
        if self.simulator and not (
            self.simulator in BUILTIN_ENVS
            or PLUGIN_PATTERN.fullmatch(self.simulator)
            or is_gymnasium_id(self.simulator)
        ):
            raise ValueError(
                f"unknown simulator {self.simulator!r}; {format_suggestion(self.simulator, BUILTIN_ENVS)} "
                "(a Gymnasium ID ends in its version, as in Pendulum-v1)"
            )
        if len(sources := [name for name in _SUPERSEDED_SETTINGS if getattr(self, name)]) > 1:
            raise ValueError(f"{' and '.join(sources)} each select the episodes; set only one of them")
        if self.center_crop and not self.data:
            raise ValueError("center_crop has no effect without data, because simulated frames are square")
        for name in _REPLAY_SETTINGS[1:]:
            if not self.replay and getattr(self, name) is not None:
                raise ValueError(f"{name} has no effect without replay; remove it, or set replay")
        return self

    @model_validator(mode="after")
    def _validate_simulator_settings(self) -> Self:
        policies = DATA_POLICIES.get(str(self.simulator), (DEFAULT_DATA_POLICY,))
        if self.data_policy not in (None, *policies):
            suggestion = format_suggestion(str(self.data_policy), policies)
            raise ValueError(f"{self.simulator} has no data_policy {self.data_policy!r}; {suggestion}")
        if self.goal_steps != DEFAULT_GOAL_STEPS and self.simulator in ENVS_WITH_SAMPLED_GOALS:
            raise ValueError(f"goal_steps has no effect in {self.simulator}, which samples goals directly")
        return self

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        if self.frameskip % (self.frame_stride or 1):
            raise ValueError(f"frame_stride ({self.frame_stride}) must divide frameskip ({self.frameskip})")
        if not self.data and self.steps and self.steps < (self.history + 1) * self.frameskip:
            raise ValueError(f"steps must be at least (history + 1) x frameskip, and is {self.steps}")
        return self


def drop_superseded_settings(inherited: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return one environment's `inherited` settings without those that `overrides` makes obsolete.

    For example, a preset's `episodes` describes the preset's collected data, not a dataset that a sweep
    names in `data`.
    """
    obsolete = {name for key, names in _SUPERSEDED_SETTINGS.items() if overrides.get(key) for name in names}
    if inherited.get("data") and overrides.get("data"):  # These sizes already refer to a dataset.
        obsolete -= set(_COLLECTION_DEFAULTS)
    if "replay" in overrides and not overrides["replay"]:
        obsolete |= set(_REPLAY_SETTINGS)
    if "simulator" in overrides and overrides["simulator"] is None:
        obsolete |= set(SIMULATOR_SETTINGS)
    return {name: value for name, value in inherited.items() if name not in obsolete}


class WindowSpec(Spec):
    """A training window: `history` + 1 frames, `frameskip` steps apart."""

    history: int
    frameskip: int

    def count_windows(self, episode_length: int, frame_stride: int) -> int:
        """Return the number of windows in an episode. Window i starts at step i x `frame_stride`."""
        return max(0, (episode_length - (self.history + 1) * self.frameskip) // frame_stride + 1)
