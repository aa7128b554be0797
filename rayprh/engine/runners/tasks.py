"""Plain Ray tasks, for data collection and small statistics on CPUs."""

import ray

from rayprh.engine.runners.base import StatelessRunner
from rayprh.engine.runners.worker import WorkerSettings, run_work_item
from rayprh.engine.scheduling.protocols import ReportResult, Submission

_run_task = ray.remote(max_retries=0)(run_work_item)  # The scheduler counts attempts.


class TaskRunner(StatelessRunner):
    """Runs each work item as one task. Ray reuses the worker processes."""

    def _run_submission(
        self, submission: Submission, settings: WorkerSettings, report_result: ReportResult
    ) -> None:
        (item,) = submission.items
        task = _run_task.options(**submission.demand.remote_options)
        report_result(item, ray.get(task.remote(item, settings)))
