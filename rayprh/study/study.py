"""A sweep bound to a store: every job that it implies, and access to the results."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayprh.config import EncoderSpec, FeatureSpec, Sweep, load_sweep
from rayprh.config.grid import format_axes
from rayprh.config.loading import Overrides, expand_grid, get_base_directory
from rayprh.config.names import normalize_name
from rayprh.encoders.hub import resolve_encoder
from rayprh.errors import InputError
from rayprh.stages import hidden
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job
from rayprh.stages.plan import TaskSampler
from rayprh.store import Artifact, Store
from rayprh.store.partition_names import format_epoch_name
from rayprh.study.cell import Cell
from rayprh.study.env_data import EnvData
from rayprh.study.graph import Graph
from rayprh.study.grid_alignment import GridCell, add_grid_alignment
from rayprh.study.models import ModelJobs
from rayprh.study.policy import get_policy_settings
from rayprh.study.results import EpisodeSequence, HiddenStates, read_hidden_states, require_partitions

if TYPE_CHECKING:
    from rayprh.envs import World
    from rayprh.models import WorldModel
    from rayprh.planning import ModelPolicy, Task

DEFAULT_STORAGE = Path("runs") / "store"

type CellSelector = Mapping[str, Any] | None


class Study:
    """The job graph of `sweep`, with its results in `store`.

    Args:
        sweep: Validated settings.
        store: Where results are read and written.
        directory: The base of the sweep's relative paths.
        must_resolve: If false, encoders need not be downloadable, and none is run to find its shape.
        origin: Identifies the sweep file and overrides, so that sweeps of one name have separate records.

    Attributes:
        cells: One `Cell` per grid cell; exactly one without a grid.
        datasets, models, encoders: Those of all cells.
        skipped_alignments: The pairs of models in different cells that share no held-out samples.

    Raises:
        InputError: A file, import or encoder that the sweep names cannot be used.
    """

    def __init__(
        self,
        sweep: Sweep,
        store: Store,
        directory: Path = Path(),
        must_resolve: bool = True,
        origin: str = "",
    ) -> None:
        self.sweep, self.store, self.directory, self.origin = sweep, store, directory, origin
        self.graph, self._context = Graph(directory), StageContext(store, compile=False)

        @functools.cache
        def resolve_once(name: str, features: FeatureSpec | None) -> EncoderSpec:
            return resolve_encoder(name, features, directory, must_resolve)

        self.cells: list[Cell] = []
        for index, (axes, settings) in enumerate(expand_grid(sweep)):
            self.graph.cell_index, self.graph.cell_label = index if axes else None, format_axes(axes)
            self.cells.append(Cell(axes, settings, self.graph, store, resolve_once, must_resolve))
        self.graph.cell_index, self.graph.cell_label = None, ""
        self.skipped_alignments = add_grid_alignment(
            self.graph, [GridCell(cell.sweep, cell.models) for cell in self.cells]
        )
        if sweep.features.normalization and not any(
            spec.features.normalization for cell in self.cells for spec in cell.encoders.values()
        ):
            raise InputError("features.normalization has no effect: every encoder has its own; remove it")
        self.datasets = [env_data for cell in self.cells for env_data in cell.datasets]
        self.models = [model for cell in self.cells for model in cell.models]
        self.encoders = {name: spec for cell in self.cells for name, spec in cell.encoders.items()}

    @classmethod
    def open(
        cls,
        sweep: str | Path,
        overrides: Overrides = (),
        storage: str | Path | None = None,
        *,
        preset: str | None = None,
        must_resolve: bool = True,
    ) -> "Study":
        """Open a preset or a sweep file. `sweep`, `overrides` and `preset` are as for `load_sweep`.

        `storage` defaults to the environment variable `RAYPRH_STORAGE`, and then to runs/store.
        """
        settings = load_sweep(sweep, overrides, preset)
        location = storage or os.environ.get("RAYPRH_STORAGE") or DEFAULT_STORAGE
        source = Path(sweep).resolve() if Path(sweep).is_file() else str(sweep).lower()
        origin = json.dumps([source, preset, overrides or ()], default=str)
        store = Store(location, settings.resources.cache_gb)
        return cls(settings, store, get_base_directory(sweep), must_resolve, origin)

    @property
    def jobs(self) -> list[Job]:
        """Every job, after its dependencies."""
        return self.graph.jobs

    def get_artifact(self, job: Job) -> Artifact:
        """Return the artifact that contains the output of `job`."""
        return self.store.get_artifact(job.stage.name, job.key)

    def select_cells(self, cell: CellSelector = None) -> list[Cell]:
        """Return the cells that have the axis values `cell`. Raises `InputError` if there is none."""
        matches = [c for c in self.cells if all(c.axes.get(k, ...) == v for k, v in (cell or {}).items())]
        if not matches:
            raise InputError(
                f"no cell has {format_axes(cell or {})}; the grid is {self.sweep.grid or 'empty'}"
            )
        return matches

    def find_model(
        self, env: str, name: str, seed: int | None = None, cell: CellSelector = None
    ) -> tuple[Cell, ModelJobs]:
        """Return the cell and the jobs of a model, by default at the first seed.

        Raises:
            InputError: No model matches, or cells with different weights do.
        """
        identity, matches = (normalize_name(str(env)), normalize_name(str(name))), []
        for candidate in self.select_cells(cell):
            models = (m for m in candidate.models if (m.env_data.env, m.name) == identity)
            if model := next((m for m in models if seed in (None, m.seed)), None):
                matches.append((candidate, model))
        if not matches:
            labels = ", ".join(dict.fromkeys(model.label for model in self.models))
            raise InputError(f"this sweep has no model {name!r} in {env!r} with that seed; it has {labels}")
        if len({(model.weights.key, model.epoch) for _, model in matches}) > 1:
            raise InputError(
                f"{len(matches)} grid cells have this model; select one, such as cell={matches[0][0].axes}"
            )
        return matches[0]

    def model(
        self,
        env: str,
        name: str,
        seed: int | None = None,
        epoch: int | None = None,
        cell: CellSelector = None,
    ) -> "WorldModel":
        """Load a trained predictor, by default the first seed's at `train.epochs`.

        In a grid, `cell` specifies axis values that select one cell. Raises `InputError` if the model is
        not in the sweep, or the epoch is not in the store.
        """
        _, model = self.find_model(env, name, seed, cell)
        partition = format_epoch_name(model.epoch if epoch is None else epoch)
        if self.get_artifact(model.weights).find_metadata(partition) is None:
            raise InputError(
                f"{self.store} has no {partition} of {model.label}; run the sweep, with it in train.keep"
            )
        return self._context.load_model(model.weights, partition)

    def agent(
        self,
        env: str,
        name: str,
        seed: int | None = None,
        epoch: int | None = None,
        cell: CellSelector = None,
    ) -> "ModelPolicy":
        """Load the predictor of `model` as a policy, with its encoder and the sweep's planner."""
        selected_cell, model = self.find_model(env, name, seed, cell)
        settings = get_policy_settings(self.graph, selected_cell.sweep, model)
        encoder = self._context.load_encoder(settings.encoder, settings.precision)
        return settings.create_policy(self.model(env, name, seed, epoch, cell), encoder)

    def _find_env_data(self, env: str, cell: CellSelector) -> tuple[Cell, EnvData]:
        matches = [
            (c, d) for c in self.select_cells(cell) for d in c.datasets if d.env == normalize_name(str(env))
        ]
        if not matches:
            raise InputError(f"invalid env={env!r}: expected one of {sorted({d.env for d in self.datasets})}")
        if len({env_data.data.key for _, env_data in matches}) > 1:
            raise InputError(f"the cells have different data; select one, such as cell={matches[0][0].axes}")
        require_partitions(self._context, matches[0][1].data, matches[0][1].data.partitions)
        return matches[0]

    def load_episodes(self, env: str, split: str = "train", cell: CellSelector = None) -> EpisodeSequence:
        """Return the episodes of `env` in `split`, "train" or "val". Raises `InputError` if absent."""
        if split not in ("train", "val"):
            raise InputError(f"invalid split={split!r}: expected 'train' or 'val'")
        return EpisodeSequence(self._context.load_dataset(self._find_env_data(env, cell)[1].data), split)

    def open_env(self, env: str, cell: CellSelector = None) -> "World":
        """Return a new instance of the simulator of `env`. Raises `InputError` if it has none."""
        from rayprh.envs import open_simulator

        if (simulator := self._find_env_data(env, cell)[1].simulator) is None:
            raise InputError(f"worlds.{env} has no simulator")
        return open_simulator(simulator)

    def load_tasks(self, env: str, cell: CellSelector = None) -> list["Task"]:
        """Return the planning tasks of `env`, in order. Raises `InputError` if it has no simulator."""
        selected_cell, env_data = self._find_env_data(env, cell)
        config = selected_cell.sweep.get_plan_config(env_data.env)
        sampler = TaskSampler(
            self.open_env(env, cell),
            self._context.load_dataset(env_data.data),
            config.seed,
            env_data.config.goal_steps,
        )
        return [sampler.sample_task(index) for index in range(config.tasks)]

    def load_hidden_states(
        self,
        env: str,
        name: str,
        seed: int | None = None,
        epoch: int | None = None,
        cell: CellSelector = None,
        pooling: str = "mean",
    ) -> HiddenStates:
        """Return the hidden states that alignment uses for the predictor of `model`.

        `pooling` is "mean" or "max", over the last frame's tokens. Raises `InputError` if they are absent.
        """
        selected_cell, model = self.find_model(env, name, seed, cell)
        partition = format_epoch_name(model.epoch if epoch is None else epoch)
        cell_index = self.cells.index(selected_cell)
        entries = (
            e for e in self.graph.entries if e.table == "alignment" and e.tags.get("cell", 0) == cell_index
        )
        for job in (job for entry in entries for job in entry.job.inputs.values()):
            if (
                job.stage is hidden.STAGE
                and job.inputs["model"].key == model.weights.key
                and partition in job.partitions
            ):
                return read_hidden_states(self._context, job, partition, pooling)
        raise InputError(f"this sweep does not measure {partition} of {model.label}; add it to train.keep")
