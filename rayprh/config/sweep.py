"""A sweep: environments x encoders x seeds, and the measurements to take on them."""

import hashlib
import re
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from rayprh.config.align import AlignConfig
from rayprh.config.base import (
    Numbers,
    Precision,
    Spec,
    format_suggestion,
    require_distinct,
)
from rayprh.config.builtin_encoders import parse_encoder
from rayprh.config.builtin_envs import BUILTIN_ENVS
from rayprh.config.controls import ControlsConfig
from rayprh.config.encoder import FeatureSpec
from rayprh.config.environment import EnvConfig
from rayprh.config.grid import Grid, TuneConfig
from rayprh.config.logging import LoggingConfig
from rayprh.config.model import ModelSpec, NamedModelConfig
from rayprh.config.names import Name, Names, normalize_name
from rayprh.config.planner import BASELINES, PlanConfig
from rayprh.config.predictions import PredictionsConfig
from rayprh.config.resources import Resources
from rayprh.config.stitch import StitchConfig, StitchId
from rayprh.config.train import TrainConfig


class Sweep(Spec):
    """Every setting of a study. docs/configuration.md describes the fields."""

    name: str = Field(min_length=1, max_length=200)
    worlds: dict[Name, EnvConfig] = Field(min_length=1, max_length=100)
    encoders: Names = Field(min_length=1, max_length=100)
    seeds: Numbers = Field((0,), min_length=1, max_length=100)
    more_seeds: dict[Name, Numbers] = Field({}, description="additional training seeds, by environment")
    precision: Precision = "auto"
    features: FeatureSpec = FeatureSpec()
    model: ModelSpec = ModelSpec()
    models: dict[Name, NamedModelConfig] = Field({}, max_length=100, description="extra predictors")
    train: TrainConfig = TrainConfig()
    predictions: PredictionsConfig = PredictionsConfig()
    plan: PlanConfig = PlanConfig()
    align: AlignConfig = AlignConfig()
    stitch: StitchConfig = StitchConfig()
    controls: ControlsConfig = ControlsConfig()
    grid: Grid = Field({}, description="values to sweep, by dotted key")
    tune: TuneConfig | None = None
    resources: Resources = Resources()
    logging: LoggingConfig = LoggingConfig()

    @field_validator("worlds", mode="before")
    @classmethod
    def _infer_simulators(cls, raw_envs: Any) -> Any:
        """An environment with a built-in name uses that simulator by default."""
        if not isinstance(raw_envs, dict):
            return raw_envs
        worlds = {}
        for name, settings in raw_envs.items():
            settings = settings or {}
            if isinstance(settings, dict):
                simulator = normalize_name(str(settings.get("simulator", name)))
                if simulator in BUILTIN_ENVS:
                    settings = {"simulator": simulator} | settings
                elif "simulator" not in settings and "data" not in settings:
                    raise ValueError(
                        f"unknown environment {name!r}; {format_suggestion(str(name), BUILTIN_ENVS)} "
                        "(a custom environment requires `simulator` or `data`)"
                    )
            worlds[name] = settings
        return worlds

    @property
    def slug(self) -> str:
        """The name of the run directory: `name`, sanitized for a path and distinct from "store"."""
        sanitized_name = re.sub(r"[^\w.-]+", "-", self.name, flags=re.ASCII).strip(".-")[:80]
        if sanitized_name == self.name and sanitized_name.lower() != "store":
            return sanitized_name
        return f"{sanitized_name or 'sweep'}-{hashlib.sha256(self.name.encode()).hexdigest()[:8]}"

    @property
    def anchor(self) -> str:
        """The model with which the others are aligned, or "best"."""
        return self.align.anchor or self.encoders[0]

    @property
    def trained_model_names(self) -> tuple[str, ...]:
        """The models that the sweep trains: one per entry of `encoders`, then those of `models`."""
        return (*self.encoders, *(name for name, config in self.models.items() if not config.pretrained))

    def get_encoder_name(self, model_name: str) -> str:
        """Return the encoder of an entry of `encoders` or `models`."""
        return self.models[model_name].encoder if model_name in self.models else model_name

    def get_model_spec(self, model_name: str) -> ModelSpec:
        """Return the predictor settings of an entry of `encoders` or `models`."""
        return self.models[model_name].resolve_spec(self.model) if model_name in self.models else self.model

    def get_seeds(self, env: str) -> tuple[int, ...]:
        """Return the training seeds of `env`."""
        return tuple(dict.fromkeys((*self.seeds, *self.more_seeds.get(env, ()))))

    def get_plan_config(self, env: str) -> PlanConfig:
        """Return `plan` with the overrides of `env` applied."""
        overrides = self.worlds[env].model_dump(include={"horizon", "replans", "tasks"}, exclude_none=True)
        return self.plan.model_copy(update=overrides)

    def get_model_names(self, env: str) -> tuple[str, ...]:
        """Return the names of the trained, pretrained and imported models of `env`."""
        return (*self.encoders, *self.models, *self.worlds[env].checkpoints)

    def get_stitch_pairs(self, env: str) -> list[tuple[str, str, tuple[int, ...]]]:
        """Return (front, back, depths) of each stitch pair whose models `env` has."""
        if self.stitch.worlds is not None and env not in self.stitch.worlds:
            return []
        pairs = (p for p in self.stitch.pairs if {p.front, p.back} <= set(self.get_model_names(env)))
        return [(pair.front, pair.back, pair.depths or self.stitch.depths) for pair in pairs]

    def get_stitch_ids(self, env: str) -> list[StitchId]:
        """Return each pair at each depth, then the controls of the first pair at its greatest depth."""
        pairs = self.get_stitch_pairs(env)
        stitch_ids = [
            StitchId(env, front, back, depth)
            for front, back, depths in pairs
            for depth in sorted(set(depths))
        ]
        for front, back, depths in pairs[:1]:
            untrained = {"untrained_front": front, "untrained_back": back}
            for control in dict.fromkeys(self.stitch.controls):
                # Only a model that the sweep trains has an epoch 0.
                if control not in untrained or untrained[control] in self.trained_model_names:
                    back_name = front if control == "self" else back
                    stitch_ids.append(StitchId(env, front, back_name, max(depths), control))
        return stitch_ids

    @model_validator(mode="after")
    def _validate_models(self) -> Self:
        for name in self.models:
            try:
                self.get_model_spec(name)
            except ValidationError as error:
                detail = error.errors()[0]
                key = ".".join(map(str, ("models", name, "model", *detail["loc"])))
                raise ValueError(f"{key}: {detail['msg'].removeprefix('Value error, ')}") from None
            except ValueError as error:
                raise ValueError(f"models.{name}: {error}") from None
        return self

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        require_distinct("seeds", self.seeds, 0)
        for encoder in (*self.encoders, *(config.encoder for config in self.models.values())):
            parse_encoder(encoder)
        for env in self.worlds:
            require_distinct("encoders, models and checkpoints", self.get_model_names(env))
            if reserved_names := set(self.get_model_names(env)) & {*BASELINES, "best"}:
                raise ValueError(f"a model or checkpoint cannot be called {reserved_names.pop()!r}")
        models = dict.fromkeys(model for env in self.worlds for model in self.get_model_names(env))
        references: list[tuple[str, Any, Any]] = [
            ("align.anchor", [self.anchor], [*models, "best"]),
            ("align.other_anchors", self.align.other_anchors, models),
            ("train.later_encoders", self.train.later_encoders, self.trained_model_names),
            ("stitch.pairs", [name for p in self.stitch.pairs for name in (p.front, p.back)], models),
            ("stitch.worlds", self.stitch.worlds or (), self.worlds),
            ("more_seeds", self.more_seeds, self.worlds),
            ("resources.ddp", self.resources.ddp, self.worlds),
        ]
        for key, names, valid_names in references:
            for name in names:
                if name not in valid_names:
                    raise ValueError(f"invalid {key}={name!r}: expected one of {list(valid_names)}")
        return self

    @model_validator(mode="after")
    def _validate_stitches(self) -> Self:
        require_distinct("stitch.widths", self.stitch.widths, 1, 65536)
        require_distinct("stitch.pairs", tuple(f"{p.front} -> {p.back}" for p in self.stitch.pairs))
        for pair in self.stitch.pairs:
            # The depths of other models are checked when their jobs are built.
            if {pair.front, pair.back} <= set(self.encoders) and not self.model.is_plugin:
                depths = pair.depths or self.stitch.depths
                require_distinct(
                    f"split depth of {pair.front} -> {pair.back}", depths, 1, self.model.depth - 1
                )
        if any(worker_count > self.train.batch_size for worker_count in self.resources.ddp.values()):
            raise ValueError("resources.ddp cannot exceed train.batch_size")
        return self

    @model_validator(mode="after")
    def _validate_tune(self) -> Self:
        if self.tune and not self.grid:
            raise ValueError("tune compares the cells of a grid, so it requires `grid`")
        return self
