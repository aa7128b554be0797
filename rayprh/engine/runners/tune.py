"""Ray Tune: the search over split depth and adapter width, and grids with early stopping.

A trial trains in its own process. One that started Ray Train would wait for the cores that it holds.
"""

import json
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.logger import JsonLoggerCallback
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.search import BasicVariantGenerator

from rayprh.engine.runners.asha import METRIC, EarlyStopper, EarlyStoppingScheduler
from rayprh.engine.runners.base import StatelessRunner
from rayprh.engine.runners.worker import RecordMetrics, WorkerSettings, run_work_item
from rayprh.engine.scheduling.protocols import ReportResult, Submission
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.stages.job import Job


def _report_metrics(job: Job, metrics: Mapping[str, float]) -> None:
    """Report to Tune, which raises `SystemExit` to stop the trial. It adds its own fields to a result."""
    tune.report({**metrics, "metric_names": list(metrics)})


def _run_trial(config: dict[str, Any], items: list[WorkItem], settings: WorkerSettings) -> None:
    item = items[config["item_index"]]
    if failure := run_work_item(item, settings.replace_context(report_metrics=_report_metrics)):
        tune.report({"failure": json.dumps(failure)})


class _ResultForwarder(TrialProgressCallback):
    """In the driver, passes each trial's metrics to `record_metrics` and its end to `report_result`.

    It replaces the default instance of its base class, which prints at every verbosity.
    """

    def __init__(
        self,
        items: list[WorkItem],
        stop_causes: Mapping[int, str],
        record_metrics: RecordMetrics,
        report_result: ReportResult,
    ) -> None:
        super().__init__()
        self._items, self._stop_causes = items, stop_causes
        self._record_metrics, self._report_result = record_metrics, report_result

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its settings into the results directory.

    def on_trial_result(self, iteration: int, trials: list, trial: Any, result: dict, **_: Any) -> None:
        if names := result.get("metric_names"):
            self._record_metrics(self._items[trial.config["item_index"]].job, {n: result[n] for n in names})

    def on_trial_complete(self, iteration: int, trials: list, trial: Any, **_: Any) -> None:
        index, failure = trial.config["item_index"], None
        if index in self._stop_causes:
            failure = Failure("stopped", self._stop_causes[index], "")
        elif "failure" in trial.last_result:
            failure = Failure(*json.loads(trial.last_result["failure"]))
        self._report_result(self._items[index], failure)

    def on_trial_error(self, iteration: int, trials: list, trial: Any, **_: Any) -> None:
        failure = Failure.from_exception(trial.get_pickled_error() or RuntimeError(), lost=True)
        self._report_result(self._items[trial.config["item_index"]], failure)


class TuneRunner(StatelessRunner):
    """Runs a submission as one Tune experiment, with a trial for each item.

    Args:
        settings: The workers' settings.
        results_directory: Receives one subdirectory per experiment, which `ExperimentAnalysis` reads.
        record_metrics: Receives every report of every trial.
        stopper: Stops a grid's trainings early by validation loss; None if the sweep has no `tune`.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        results_directory: Path,
        record_metrics: RecordMetrics,
        stopper: EarlyStopper | None,
    ) -> None:
        super().__init__(settings)
        self._results_directory = results_directory.absolute()
        self._record_metrics, self._stopper = record_metrics, stopper

    def _get_parameters(self, job: Job) -> dict[str, Any]:
        parameters = {"env": job.tags.env, "model": job.tags.model, "seed": job.tags.seed}
        if self._stopper and job in self._stopper.trials:
            axes = self._stopper.trials[job].axes.items()
            # Tune would search inside a list or a mapping.
            return parameters | {k: v if isinstance(v, str | float | int) else json.dumps(v) for k, v in axes}
        return parameters | {"depth": job.spec.depth, "width": job.spec.width or 0}

    def _run_submission(
        self, submission: Submission, settings: WorkerSettings, report_result: ReportResult
    ) -> None:
        items, jobs = submission.items, [item.job for item in submission.items]
        scheduler = None
        if self._stopper and jobs[0] in self._stopper.trials:
            scheduler = EarlyStoppingScheduler(self._stopper, jobs)
        # The store has the other points of the search space, so only these are evaluated.
        points = [self._get_parameters(job) | {"item_index": index} for index, job in enumerate(jobs)]
        space = {name: tune.choice(list(dict.fromkeys(p[name] for p in points))) for name in points[0]}
        stop_causes = scheduler.stop_causes if scheduler else {}
        trainable = tune.with_parameters(_run_trial, items=items, settings=settings)
        tune.Tuner(
            tune.with_resources(trainable, submission.demand.bundle),
            param_space=space,
            tune_config=tune.TuneConfig(
                metric=METRIC,
                mode="min",
                num_samples=len(points),
                search_alg=BasicVariantGenerator(points, max_concurrent=submission.worker_count),
                scheduler=scheduler,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=f"{jobs[0].stage.name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}",
                storage_path=str(self._results_directory),
                verbose=0,
                callbacks=[
                    JsonLoggerCallback(),
                    _ResultForwarder(items, stop_causes, self._record_metrics, report_result),
                ],
            ),
        ).fit()
