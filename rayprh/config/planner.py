"""Planning settings, and the registry of built-in solvers."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from rayprh.config.base import AnyCase, OmitFromKey, OneOrMany, Spec, format_suggestion
from rayprh.config.builtin_encoders import PLUGIN_PATTERN

# A forward and a backward pass cost about as much as three forward passes.
ROLLOUTS_PER_GRADIENT = 3


class SolverEntry(NamedTuple):
    """The registration of a built-in solver. It is here so that settings validate without torch.

    Attributes:
        entry_point: MODULE:CLASS, where MODULE is in `rayprh.planning.solvers`.
        settings: The fields of `PlannerSpec` that the solver reads, in addition to `_COMMON_SETTINGS`.
        defaults: The solver's defaults, where they differ from those of `PlannerSpec`.
        requires_gradients: Whether the solver differentiates the cost.
    """

    entry_point: str
    settings: tuple[str, ...]
    defaults: dict[str, Any]
    requires_gradients: bool = False


_COMMON_SETTINGS = ("name", "candidates", "iterations", "elites")
_SAMPLING_SETTINGS = ("shrink", "momentum", "keep_elites", "tolerance", "screening")
_FAST_DEFAULTS = {"iterations": 8, "correlation": 0.5, "shrink": 0.85, "momentum": 0.2, "keep_elites": True}
SOLVERS = {
    "cem": SolverEntry("cem:CemSolver", (*_SAMPLING_SETTINGS, "correlation"), {}),
    "fast": SolverEntry("cem:CemSolver", (*_SAMPLING_SETTINGS, "correlation"), _FAST_DEFAULTS),
    "screened": SolverEntry(
        "cem:CemSolver",
        (*_SAMPLING_SETTINGS, "correlation"),
        _FAST_DEFAULTS | {"candidates": 30, "iterations": 6, "elites": 4, "screening": 16},
    ),
    "icem": SolverEntry(
        "icem:IcemSolver",
        (*_SAMPLING_SETTINGS, "noise_exponent"),
        {"iterations": 10, "noise_exponent": 1.0, "shrink": 0.8, "momentum": 0.1, "keep_elites": True},
    ),
    "mppi": SolverEntry(
        "mppi:MppiSolver",
        (*_SAMPLING_SETTINGS, "correlation", "temperature"),
        {"iterations": 10, "elites": 10, "correlation": 0.5, "temperature": 0.5},
    ),
    "gradient": SolverEntry(
        "gradient:GradientSolver",
        ("correlation", "learning_rate"),
        {"iterations": 20, "elites": 2, "correlation": 0.5, "learning_rate": 0.3},
        requires_gradients=True,
    ),
}


def _normalize_solver_name(name: str) -> str:
    name = name.strip()
    if PLUGIN_PATTERN.fullmatch(name):
        return name
    if name.lower() not in SOLVERS:
        raise ValueError(f"unknown planner {name!r}; {format_suggestion(name, [*SOLVERS, 'FILE.py:CLASS'])}")
    return name.lower()


class PlannerSpec(Spec):
    """A solver and its settings. `name` selects the defaults of the other fields; a string is a name."""

    name: Annotated[str, AfterValidator(_normalize_solver_name)] = "cem"
    candidates: int = Field(50, ge=2, le=100_000)
    iterations: int = Field(30, ge=1, le=1000)
    elites: int = Field(5, ge=2)
    correlation: float = Field(0.0, ge=0, lt=1, description="of noise between consecutive simulator steps")
    shrink: float = Field(1.0, gt=0, le=1, description="factor on the population at each iteration")
    momentum: float = Field(0.0, ge=0, lt=1, description="weight of the previous distribution in an update")
    keep_elites: bool = False
    tolerance: Annotated[float, OmitFromKey(when=0.0), Field(ge=0, lt=1)] = 0.0
    screening: Annotated[int, OmitFromKey(when=1), Field(ge=1, le=64)] = 1
    noise_exponent: Annotated[float, OmitFromKey(when=0.0), Field(ge=0, le=4)] = 0.0
    temperature: Annotated[float, OmitFromKey(when=1.0), Field(gt=0)] = 1.0
    learning_rate: Annotated[float, OmitFromKey(when=0.1), Field(gt=0)] = 0.1
    arguments: Annotated[dict[str, JsonValue] | None, OmitFromKey(when=None)] = None

    @model_validator(mode="before")
    @classmethod
    def _apply_solver_defaults(cls, raw_config: object) -> object:
        if isinstance(raw_config, str):
            raw_config = {"name": raw_config}
        if isinstance(raw_config, dict) and (
            entry := SOLVERS.get(str(raw_config.get("name")).strip().lower())
        ):
            return entry.defaults | raw_config
        return raw_config

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.elites > self.candidates:
            raise ValueError(f"elites ({self.elites}) cannot exceed candidates ({self.candidates})")
        if self.is_plugin:
            return self
        valid_names = (*_COMMON_SETTINGS, *SOLVERS[self.name].settings)
        for name, field in type(self).model_fields.items():
            if name not in valid_names and getattr(self, name) != field.default:
                raise ValueError(
                    f"{name} has no effect on the planner {self.name}, "
                    f"which takes {', '.join(valid_names[1:])}"
                )
        return self

    @property
    def is_plugin(self) -> bool:
        """Whether `name` is FILE.py:CLASS."""
        return self.name not in SOLVERS

    @property
    def requires_gradients(self) -> bool:
        """Whether this is a built-in solver that differentiates the cost."""
        return not self.is_plugin and SOLVERS[self.name].requires_gradients

    @property
    def populations(self) -> list[int]:
        """The rollouts of each iteration. An upper bound with `tolerance`, and an estimate for a plugin."""
        if self.requires_gradients:
            return [self.candidates, *[ROLLOUTS_PER_GRADIENT * self.elites] * self.iterations, self.elites]
        minimum = min(self.candidates, 3 * self.elites)
        return [max(minimum, round(self.candidates * self.shrink**i)) for i in range(self.iterations)]

    def __str__(self) -> str:
        return f"{self.name} {self.candidates}x{self.iterations}"


BASELINES = ("random", "no-op", "oracle", "proprio")
Baseline = Literal["random", "no-op", "oracle", "proprio"]


class PlanConfig(Spec):
    """The `plan` section of a sweep."""

    planner: PlannerSpec = PlannerSpec()
    objective: str | None = Field(None, description="FILE.py:CLASS; replaces the built-in objective")
    tasks: int = Field(50, ge=1, le=10_000)
    seed: int = Field(99, ge=0)
    horizon: int = Field(5, ge=1, le=100)
    replans: int = Field(10, ge=1, le=1000, description="maximum number of MPC iterations")
    execute_steps: int | None = Field(None, ge=1, le=100, description="model steps executed of each plan")
    warm_start: bool = Field(True, description="start a search from the previous plan's unexecuted steps")
    baselines: Annotated[tuple[Annotated[Baseline, AnyCase], ...], OneOrMany] = ("random", "no-op", "oracle")

    @model_validator(mode="after")
    def _validate_objective(self) -> Self:
        if self.objective is not None and not PLUGIN_PATTERN.fullmatch(self.objective):
            raise ValueError(f"invalid objective={self.objective!r}: expected FILE.py:CLASS")
        return self
