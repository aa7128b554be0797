"""Run one work item in a worker process, under any runner."""

import dataclasses
import gc
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import ray

from rayprh.engine.capacity import Demand
from rayprh.engine.ray_internals import get_log_directory
from rayprh.engine.runners.watchdog import watch_external_calls
from rayprh.engine.shared_storage import require_shared_store
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.gc_tuning import defer_full_collections
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job
from rayprh.store.artifact import FAILURE

type RecordMetrics = Callable[[Job, Mapping[str, float]], None]

_TIMEOUT_PREFIX = "timeout: "


@dataclasses.dataclass(frozen=True)
class WorkerSettings:
    """The settings sent with each work item: the stage context and `resources.call_timeout_seconds`."""

    context: StageContext
    call_timeout_seconds: float

    def replace_context(self, **fields: Any) -> Self:
        """Return a copy whose context has the given `fields`."""
        return dataclasses.replace(self, context=dataclasses.replace(self.context, **fields))

    def apply_demand(self, demand: Demand) -> Self:
        """Return a copy for a worker that has the resources of `demand`."""
        return self.replace_context(use_gpu=demand.gpus > 0, threads=demand.threads)


def _record_timeout(job: Job, settings: WorkerSettings, call: str, stack: str) -> None:
    cause = (
        f"{_TIMEOUT_PREFIX}{call} did not return within {settings.call_timeout_seconds:g} seconds; "
        "fix it, or increase resources.call_timeout_seconds"
    )
    settings.context.get_artifact(job).record_failure(cause, stack)


def _find_timeout(job: Job, settings: WorkerSettings, dump_prefix: Path) -> Failure | None:
    """Return the timeout of an earlier attempt at `job`. The driver deletes those of earlier runs."""
    for path in dump_prefix.parent.glob(f"{dump_prefix.name}-*"):
        if stacks := path.read_text(errors="replace") if path.exists() else "":
            location = next((line.strip() for line in stacks.splitlines() if "File " in line), "")
            _record_timeout(job, settings, f"a call that contains the GIL ({location})", stacks)
    record = settings.context.get_artifact(job).read_record(FAILURE)
    if record and record["cause"].startswith(_TIMEOUT_PREFIX):
        return Failure("final", record["cause"], record["log"])
    return None


def _release_gpu_memory() -> None:
    """Return the memory of the previous item's models to the device, which other workers may share."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def run_work_item(
    item: WorkItem, settings: WorkerSettings, get_job_state: Callable[[Job, StageContext], Any] | None = None
) -> Failure | None:
    """Compute the partitions of `item`, and return the failure, if any, instead of raising it.

    A hung call cannot be interrupted, so a timeout is recorded in the store and the process exits.
    The retry of the lost item then returns that record as its failure.

    Args:
        item: The job and its partitions.
        settings: The context and the timeout.
        get_job_state: Returns the `job_state` of the context.
    """
    defer_full_collections()
    job, runtime = item.job, ray.get_runtime_context()
    dump_prefix = Path(get_log_directory(), f"rayprh-stacks-{runtime.get_job_id()}-{job.key}")

    def exit_on_timeout(call: str, stack: str) -> None:
        try:
            _record_timeout(job, settings, call, stack)
        finally:
            os._exit(1)

    try:
        require_shared_store(settings.context.store.filesystem)
        if timeout := _find_timeout(job, settings, dump_prefix):
            return timeout
        dump_path = Path(f"{dump_prefix}-{os.getpid()}")
        with watch_external_calls(settings.call_timeout_seconds, exit_on_timeout, dump_path):
            if get_job_state:
                settings = settings.replace_context(job_state=get_job_state(job, settings.context))
            settings.context.run(job, item.partitions)
        if job.stage.runner in ("train", "tune", "task"):
            _release_gpu_memory()
    except Exception as error:
        return Failure.from_exception(error)._replace(node_id=runtime.get_node_id())
    return None
