"""The base class of runners whose workers end with each submission."""

import abc
import functools
from collections.abc import Callable

from rayprh.engine.runners.worker import WorkerSettings
from rayprh.engine.scheduling.protocols import ReportResult, Submission


class StatelessRunner(abc.ABC):
    """A `Runner` that contains no worker between submissions. Subclasses implement `_run_submission`."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings

    @abc.abstractmethod
    def _run_submission(
        self, submission: Submission, settings: WorkerSettings, report_result: ReportResult
    ) -> None:
        """Run the items of `submission`, and pass the result of each to `report_result`."""

    def prepare(self, submission: Submission) -> Callable[[ReportResult], None]:
        """Return the function that runs `submission`."""
        return functools.partial(
            self._run_submission, submission, self._settings.apply_demand(submission.demand)
        )

    def release(self, submission: Submission) -> None:  # noqa: B027
        """Do nothing: the workers of `submission` have ended."""

    def release_idle(self) -> None:  # noqa: B027
        """Do nothing: there is no idle worker."""
