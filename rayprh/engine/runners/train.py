"""Ray Train: long-lived runs that each execute a sequence of trainings.

A run takes seconds to start, which is longer than a small training. Its workers therefore receive work
items through a queue. Metrics and results return through `ray.train.report`. Checkpoints go to the
store, not to Ray Train, so a training resumes under any driver and cluster.
"""

import functools
import tempfile
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray.train

from rayprh.engine.capacity import Demand
from rayprh.engine.ray_internals import get_data_parallel_trainer_class, remove_helper_actors
from rayprh.engine.runners.broker import MessageQueue, start_broker
from rayprh.engine.runners.pool import PoolRunner
from rayprh.engine.runners.worker import RecordMetrics, WorkerSettings, run_work_item
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.stages.job import Job

_ITEM_COMPLETE = "item_complete"
_EXIT_TIMEOUT_SECONDS = 30.0


class _ItemError(Exception):
    """Carries the fields of a `Failure` out of Ray Train, which then ends the other DDP ranks."""


class _ReportForwarder(ray.train.UserCallback):
    """In the run's controller process, sends each report of rank 0 to the driver."""

    def __init__(self, reports: MessageQueue) -> None:
        self._reports = reports

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        self._reports.put(metrics[0])


def _report_metrics(job: Job, metrics: Mapping[str, float]) -> None:
    ray.train.report(dict(metrics))


def _serve_work_items(item_queues: list[MessageQueue], rendezvous_path: Path | None) -> None:
    """The training function of each rank: run the items in its queue until it receives None."""
    rank = ray.train.get_context().get_world_rank()
    while message := item_queues[rank].get():
        item, settings = message
        if rendezvous_path:
            import torch.distributed as dist

            backend = "nccl" if settings.context.device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, f"file://{rendezvous_path}", rank=rank, world_size=len(item_queues)
            )
            rendezvous_path = None
        if failure := run_work_item(item, settings.replace_context(report_metrics=_report_metrics)):
            raise _ItemError(*failure)
        ray.train.report({_ITEM_COMPLETE: True})


def build_scaling_config(request: Demand, world_size: int) -> ray.train.ScalingConfig:
    """Return the placement of `world_size` ranks, each with the resources of `request`, on one node."""
    return ray.train.ScalingConfig(
        num_workers=world_size,
        use_gpu=request.gpus > 0,
        # A placement group bundle cannot be empty.
        resources_per_worker=request.bundle | ({} if request.amount else {"memory": 1}),
        placement_strategy="STRICT_PACK",  # An all-reduce across nodes is slower than one GPU.
    )


class _TrainRun:
    """One call of `Trainer.fit`, in a thread of the driver."""

    def __init__(
        self, broker: Any, request: Demand, world_size: int, is_embedded: bool, record_metrics: RecordMetrics
    ) -> None:
        self._record_metrics = record_metrics
        self._name = f"rayprh-{uuid.uuid4().hex[:12]}"
        self._item_queues = [MessageQueue(broker, f"{self._name}/{rank}") for rank in range(world_size)]
        self._reports = MessageQueue(broker, f"{self._name}/reports")
        self.thread = threading.Thread(target=self._fit, args=(request, world_size, is_embedded), daemon=True)
        self.thread.start()

    def _create_trainer(self, request: Demand, world_size: int, is_embedded: bool, directory: str) -> Any:
        trainer_class, rendezvous_path = get_data_parallel_trainer_class(), None
        if world_size > 1 and is_embedded:  # TorchTrainer's TCP rendezvous listens on every interface.
            rendezvous_path = Path(directory, "rendezvous")
        elif world_size > 1:
            from ray.train.torch import TorchTrainer

            trainer_class = TorchTrainer
        return remove_helper_actors(trainer_class, is_embedded)(
            functools.partial(_serve_work_items, self._item_queues, rendezvous_path),
            scaling_config=build_scaling_config(request, world_size),
            run_config=ray.train.RunConfig(
                name=self._name, storage_path=directory, callbacks=[_ReportForwarder(self._reports)]
            ),
        )

    def _fit(self, request: Demand, world_size: int, is_embedded: bool) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="rayprh-train-", ignore_cleanup_errors=True) as directory:
                self._create_trainer(request, world_size, is_embedded, directory).fit()
        except Exception as error:
            errors = (
                list(error.worker_failures.values()) if isinstance(error, ray.train.WorkerGroupError) else []
            )
            # The death of one rank makes the collective calls of the others raise too.
            is_item_error = errors and all(isinstance(worker_error, _ItemError) for worker_error in errors)
            self._reports.put(
                Failure(*errors[0].args) if is_item_error else Failure.from_exception(error, lost=True)
            )

    def run_item(self, item: WorkItem, settings: WorkerSettings) -> Failure | None:
        for queue in self._item_queues:
            queue.put((item, settings))
        while not isinstance(report := self._reports.get(), Failure):
            if _ITEM_COMPLETE in report:
                return None
            self._record_metrics(item.job, report)
        return report

    def close(self) -> None:
        for queue in self._item_queues:
            queue.put(None)


class TrainRunner(PoolRunner):
    """Runs trainings on a pool of Ray Train runs, and passes their reports to `record_metrics`."""

    def __init__(self, settings: WorkerSettings, is_embedded: bool, record_metrics: RecordMetrics) -> None:
        super().__init__(settings, is_embedded)
        self._record_metrics = record_metrics
        self._threads: list[threading.Thread] = []

    @functools.cached_property
    def _broker(self) -> Any:
        return start_broker()

    def _create_worker(self, request: Demand, world_size: int) -> _TrainRun:
        run = _TrainRun(self._broker, request, world_size, self._is_embedded, self._record_metrics)
        self._threads = [thread for thread in self._threads if thread.is_alive()] + [run.thread]
        return run

    def close(self) -> None:
        """End every idle run, and wait for its thread: Ray must not shut down during `fit`."""
        super().close()
        for thread in self._threads:
            thread.join(_EXIT_TIMEOUT_SECONDS)
