"""The destinations of training metrics that the `logging` section selects."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from rayprh.config import Sweep
from rayprh.engine.monitoring.tensorboard import TensorBoardWriter
from rayprh.errors import InputError
from rayprh.stages.job import Job


class MetricWriter(Protocol):
    """A destination of metrics. Its methods are not called concurrently."""

    def write_metrics(self, job: Job, step: int, metrics: Mapping[str, float]) -> None:
        """Record the `metrics` of `job` at the optimizer `step`."""

    def close(self) -> None:
        """Flush the metrics."""


class WandbWriter:
    """One Weights & Biases run for the sweep. Each job has a section, plotted against its own step.

    The `WANDB_*` environment variables select the account, project and mode.

    Raises:
        InputError: The package is not installed, or the run cannot start.
    """

    def __init__(self, sweep: Sweep, run_directory: Path) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise InputError("logging.wandb requires the wandb package: pip install 'rayprh[wandb]'")
        import wandb

        run_directory.mkdir(parents=True, exist_ok=True)
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "rayprh"),
                name=sweep.name,
                dir=run_directory,
                config=sweep.model_dump(mode="json"),
                reinit="create_new",
                # The command line and the console may show the credentials in a storage URI.
                settings=wandb.Settings(
                    console="off", silent=True, x_disable_meta=True, x_disable_stats=True
                ),
            )
        except wandb.Error as error:
            raise InputError(
                f"cannot start the run of logging.wandb: {error}; set WANDB_API_KEY, or WANDB_MODE=offline"
            ) from None
        self._defined_names: set[str] = set()

    def write_metrics(self, job: Job, step: int, metrics: Mapping[str, float]) -> None:
        """Log the `metrics` of `job` as STAGE LABEL/NAME."""
        section = repr(job.continues or job).replace("/", " ").replace("*", "_")
        row = {f"{section}/{name}": value for name, value in metrics.items()}
        for name in row.keys() - self._defined_names:
            self._run.define_metric(name, step_metric=f"{section}/step")
            self._defined_names.add(name)
        self._run.log(row | {f"{section}/step": step})

    def close(self) -> None:
        """Finish the run."""
        self._run.finish()


def open_metric_writers(sweep: Sweep, run_directory: Path) -> list[MetricWriter]:
    """Return the writers that `sweep.logging` enables. Raises `InputError` as `WandbWriter` does."""
    writers: list[MetricWriter] = []
    if sweep.logging.tensorboard:
        writers.append(TensorBoardWriter(run_directory / "tensorboard"))
    if sweep.logging.wandb:
        writers.append(WandbWriter(sweep, run_directory))
    return writers
