"""The real-time driver of the scheduler: one thread per submission, and a queue of their results."""

import functools
import queue
import threading
import time
from collections.abc import Callable

from rayprh.engine.scheduling.protocols import ReportResult, Runner, Submission
from rayprh.engine.scheduling.scheduler import Scheduler
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.stages.job import Job

_TICK_SECONDS = 1.0


def run_scheduler(scheduler: Scheduler, get_runner: Callable[[Job], Runner]) -> dict[Job, Failure]:
    """Run until every job has finished, failed, or is blocked by a failure, and return the failures.

    `get_runner` returns the runner of a submission's first job.

    Raises:
        BudgetExceededError: The spend reached `resources.max_dollars`. The caller ends the running work.
    """
    events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    runners: dict[Runner, None] = {}

    def end_submission(submission: Submission, runner: Runner, failure: Failure) -> None:
        scheduler.handle_end(submission, failure)
        runner.release(submission)

    def run_submission(submission: Submission, runner: Runner, run: Callable[[ReportResult], None]) -> None:
        def report_result(item: WorkItem, failure: Failure | None) -> None:
            events.put(functools.partial(scheduler.handle_result, submission, item, failure))

        failure = Failure("lost", "a worker exited without a result", "")
        try:
            run(report_result)
        except Exception as error:
            failure = Failure.from_exception(error, lost=True)
        finally:
            events.put(functools.partial(end_submission, submission, runner, failure))

    scheduler.advance_clock(time.monotonic())
    while not scheduler.is_finished:
        prepared = []
        for submission in scheduler.create_submissions():
            runner = get_runner(submission.items[0].job)
            runners[runner] = None
            prepared.append((submission, runner, runner.prepare(submission)))
        for runner in runners:
            runner.release_idle()
        for arguments in prepared:
            threading.Thread(target=run_submission, args=arguments, daemon=True).start()
        scheduler.report_state()
        try:
            handlers = [events.get(timeout=_TICK_SECONDS)]
        except queue.Empty:
            handlers = []
        handlers += [events.get() for _ in range(events.qsize())]
        scheduler.advance_clock(time.monotonic())
        for handle_event in handlers:
            handle_event()
    for runner in runners:
        runner.release_idle()
    return scheduler.failures
