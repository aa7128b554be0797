"""The paper's published scores, and the differences between a sweep's protocol and the paper's."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rayprh.analysis.run_data import CellData
from rayprh.config import Sweep, TrainSpec
from rayprh.config.base import Spec
from rayprh.config.environment import EnvConfig
from rayprh.config.stitch import StitchId

PAPER_TITLE = "Platonic Representation Hypothesis on World Models"
PAPER_URL = "https://sellerbubble.github.io/platonic-representation-hypothesis-on-world-models/"

_TABLE_1_ENVS = ("pointmaze", "pusht", "wall", "rope", "granular")
_TABLE_1 = {
    "resnet18": (0.76, 0.26, 0.30, 1.73, 0.85),
    "mae": (0.88, 0.72, 0.56, 1.27, 0.30),
    "siglip": (1.00, 0.68, 0.86, 1.33, 0.42),
    "dinov2-s": (1.00, 0.90, 0.90, 1.24, 0.50),
    "dinov2-b": (0.72, 0.88, 0.82, 1.19, 0.60),
    "dinov2-l": (0.74, 0.90, 0.78, 1.11, 0.48),
    "dinov2-g": (0.74, 0.88, 0.92, 1.12, 0.48),
}
_TABLE_2_ENVS = ("pointmaze", "wall")
_TABLE_2 = {
    ("dinov2-s", "siglip", 1): (0.86, 0.30),
    ("dinov2-s", "siglip", 2): (0.86, 0.38),
    ("dinov2-s", "siglip", 3): (0.90, 0.62),
    ("dinov2-s", "mae", 3): (0.84, 0.42),
    ("siglip", "dinov2-s", 3): (0.76, 0.64),
    ("siglip", "mae", 3): (0.88, 0.50),
    ("mae", "dinov2-s", 3): (0.74, 0.02),
    ("mae", "siglip", 3): (0.72, 0.00),
}

# Settings that make the whole sweep a control experiment.
CONTROL_SETTINGS = {
    "model.use_proprio": "the predictor gets no proprio",
    "train.shuffle_actions": "each window is trained with another window's actions",
}
# By setting, or else by section.
_DESCRIPTIONS = {name: f"control: {description}" for name, description in CONTROL_SETTINGS.items()} | {
    "features.patches": "frames are encoded at another resolution",
    "features.grid": "features are pooled to this many tokens per side",
    "model.standardise_features": "features are centered and scaled",
    "model.predict_change": "the predictor outputs the change from the last frame",
    "model.learn_skip_gain": "a trained gain scales the last frame before the change is added",
    "model.conditioning_mlp_dim": "an MLP on action and proprio is added to every token",
    "model.inner_width": "the blocks' hidden dimension; action and proprio are added to every token",
    "model.fixed_proprio": "the proprio embedding is not trained",
    "plan.planner.name": "the planning algorithm (fast and screened are tuned iCEM variants)",
    "episodes": "the amount of data",
    "steps": "the amount of data",
    "frame_stride": "only every n-th frame is stored",
    "held_out": "the fraction of episodes held out",
    "alpha": "the weight of proprio in the planning cost",
    "model": "the predictor's architecture",
    "train": "the training hyperparameters",
    "plan": "the planning protocol",
}


class Departure(NamedTuple):
    """A setting that differs from the paper's. `env` is empty if it applies to all environments."""

    env: str
    setting: str
    value: str
    paper_value: str
    description: str


class Comparability(NamedTuple):
    """Whether scores compare with the paper's: "roughly" or "no". No environment is exactly the paper's."""

    comparable: str
    reason: str


def _get_env_score(data: CellData, env: str, simulators: tuple[str, ...], scores: tuple[float, ...]) -> float:
    return dict(zip(simulators, scores, strict=False)).get(data.sweep.worlds[env].simulator or "", math.nan)


def get_paper_score(data: CellData, env: str, model: str) -> float:
    """Return the score of `model` in the paper's Table 1, or NaN."""
    return _get_env_score(data, env, _TABLE_1_ENVS, _TABLE_1.get(data.find_builtin_encoder(model) or "", ()))


def get_paper_stitched_success(data: CellData, stitch: StitchId) -> float:
    """Return the success rate of `stitch` in the paper's Table 2, or NaN."""
    front, back = (data.find_builtin_encoder(name) or "" for name in (stitch.front, stitch.back))
    scores = _TABLE_2.get((front, back, stitch.depth), ()) if stitch.control == "none" else ()
    return _get_env_score(data, stitch.env, _TABLE_2_ENVS, scores)


def _compare_specs(
    actual: Spec, paper: Spec, prefix: str, fields: Iterable[str] | None = None, env: str = ""
) -> Iterator[Departure]:
    for name in fields or type(paper).model_fields:
        if (value := getattr(actual, name)) != (paper_value := getattr(paper, name)):
            setting = prefix + name
            description = _DESCRIPTIONS.get(setting) or _DESCRIPTIONS.get(setting.partition(".")[0], "")
            yield Departure(env, setting, str(value).lower(), str(paper_value).lower(), description)


def find_departures(sweep: Sweep) -> list[Departure]:
    """Return the settings of `sweep` that differ from the paper's, which are the defaults."""
    train_fields = ["epochs", *(name for name in TrainSpec.model_fields if name != "shuffle_frames")]
    departures = [
        *_compare_specs(sweep.features, type(sweep.features)(), "features."),
        *_compare_specs(sweep.model, type(sweep.model)(), "model."),
        *_compare_specs(sweep.train, type(sweep.train)(), "train.", train_fields),
        *_compare_specs(sweep.plan.planner, type(sweep.plan.planner)(), "plan.planner."),
        *_compare_specs(
            sweep.plan, type(sweep.plan)(), "plan.", ("horizon", "replans", "execute_steps", "objective")
        ),
    ]
    for env, config in sweep.worlds.items():
        if config.simulator in _TABLE_1_ENVS:
            fields = ["episodes", "steps", "frame_stride", "held_out", "history", "frameskip", "alpha"]
            fields += ["goal_steps", "horizon", "replans"]
            fields = [name for name in fields if getattr(config, name) is not None]
            departures += _compare_specs(config, EnvConfig(simulator=config.simulator), "", fields, env)
    return departures


def _assess_env(config: EnvConfig) -> Comparability:
    match config.simulator:
        case "rope" | "granular":
            return Comparability("no", "the physics are 2-D, where the paper's are 3-D")
        case "pointmaze":
            return Comparability("roughly", "the dynamics are the same, but frames are rendered in 2-D")
        case "wall" | "pusht" if config.data:
            return Comparability("roughly", "provided that the imported data are DINO-WM's")
        case "wall":
            return Comparability("roughly", "the task is the same, but the data cover the door better")
        case "pusht" if config.replay:
            return Comparability("roughly", "the data are noisy replays; DINO-WM's noise level is unknown")
        case "pusht":
            return Comparability("no", "data and tasks come from a scripted policy, not from demonstrations")
    return Comparability("no", "the paper does not have this environment")


def assess_comparability(sweep: Sweep, env: str) -> Comparability:
    """Return whether the scores of `sweep` in `env` compare with the paper's, and why."""
    result = _assess_env(sweep.worlds[env])
    if departure_count := sum(departure.env in ("", env) for departure in find_departures(sweep)):
        suffix = f"; also, {result.reason}" if result.comparable == "no" else ""
        return Comparability("no", f"settings that depart from the paper's: {departure_count}{suffix}")
    return result
