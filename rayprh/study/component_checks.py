"""Test one environment, encoder, predictor or solver against its protocol, outside any sweep."""

from collections.abc import Sequence
from pathlib import Path

from rayprh.config import PlannerSpec, load_sweep
from rayprh.config.builtin_encoders import PLUGIN_PATTERN
from rayprh.config.builtin_envs import BUILTIN_ENVS, is_gymnasium_id
from rayprh.config.names import normalize_name
from rayprh.encoders.encoder import check_encoder, load_encoder
from rayprh.encoders.hub import resolve_encoder
from rayprh.envs import check_world, open_simulator
from rayprh.errors import InputError
from rayprh.models import WorldModel
from rayprh.plugins import resolve_plugin
from rayprh.study.env_data import resolve_simulator
from rayprh.study.model_plugins import check_predictor
from rayprh.study.planning import resolve_solver
from rayprh.timeouts import limit_duration


def _identify_kind(name: str) -> str:
    if not PLUGIN_PATTERN.fullmatch(name):
        return "environment" if name in BUILTIN_ENVS or is_gymnasium_id(name) else "encoder"
    plugin = resolve_plugin(name, instantiate=False)
    factory = plugin.load()
    if hasattr(factory, "embed_inputs") or (isinstance(factory, type) and issubclass(factory, WorldModel)):
        return "predictor"
    if hasattr(factory, "solve"):
        return "solver"
    return "environment" if hasattr(plugin.instantiate(), "action_space") else "encoder"


def check_component(name: str, overrides: Sequence[str] = ()) -> str:
    """Test the built-in name, Gymnasium ID or FILE.py:CLASS `name`, and return a summary.

    Args:
        name: The component.
        overrides: KEY=VALUE settings of a predictor, applied to the `smoke` preset's, or of `features`.

    Raises:
        InputError: The component violates its protocol, or times out.
    """
    name, details = normalize_name(name), ""
    with limit_duration(f"checking {name}"):
        if (kind := _identify_kind(name)) in ("environment", "solver") and overrides:
            raise InputError(
                f"--set applies to a sweep, a predictor or an encoder, and not to the {kind} {name}"
            )
        if kind == "environment":
            check_world(env := open_simulator(resolve_simulator(name, Path())))
            details = f": {env.state_size} state and {env.action_size} action dimensions"
        elif kind == "encoder":
            if other_keys := [item for item in overrides if not item.startswith("features")]:
                raise InputError(f"--set {other_keys[0]} does not apply to an encoder; only features.* does")
            features = load_sweep("paper", overrides).features
            encoder = load_encoder(resolve_encoder(name, features))
            details = ": {} tokens of {} features".format(*check_encoder(encoder))
        elif kind == "solver":
            resolve_solver(PlannerSpec(name=name), Path())
        elif violations := check_predictor(
            load_sweep("smoke", [f"model.architecture={name}", *overrides]).model, Path()
        ):
            raise InputError("\n- ".join([f"{name} violates the predictor protocol:", *violations]))
    return f"{name} is a valid {kind}{details}"
