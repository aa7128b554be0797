"""Ray Data: read shards of episodes or hidden states, and encode or search them with `map_batches`."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from rayprh.engine.ray_internals import map_blocks_on_gpus
from rayprh.engine.runners.base import StatelessRunner
from rayprh.engine.runners.shard_reader import attach_shards, read_input_shards
from rayprh.engine.runners.worker import WorkerSettings, run_work_item
from rayprh.engine.scheduling.protocols import ReportResult, Submission
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.store import Store

_SHARD_SCHEMA = pa.schema(
    {"item_index": pa.int64(), "paths": pa.list_(pa.string()), "shards": pa.large_list(pa.large_binary())}
)


def _read_block(item_index: int, item: WorkItem, store: Store) -> Iterator[pa.Table]:
    shards = read_input_shards(item, store)
    yield pa.table([[item_index], [list(shards)], [list(shards.values())]], schema=_SHARD_SCHEMA)


class ShardDatasource(ray.data.Datasource):
    """One row per work item, holding the shard files that the item reads from `store`."""

    def __init__(self, items: list[WorkItem], store: Store) -> None:
        super().__init__()
        self._items, self._store = items, store

    def estimate_inmemory_data_size(self) -> None:
        """Return None: commit records do not hold file sizes."""

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        """Return one read task per item."""
        metadata = BlockMetadata(num_rows=1, size_bytes=None, input_files=None, exec_stats=None)
        return [
            ray.data.ReadTask(functools.partial(_read_block, index, item, self._store), metadata)
            for index, item in enumerate(self._items)
        ]


class ShardMapper:
    """Maps rows of `ShardDatasource` to `item_index` and `failure`. Its process loads an encoder once."""

    def __init__(self, items: list[WorkItem], settings: WorkerSettings) -> None:
        self._items, self._settings = items, settings

    def __call__(self, batch: pa.Table) -> pa.Table:
        failures = []
        for row in batch.to_pylist():
            shards = dict(zip(row["paths"], row["shards"], strict=True))
            settings = self._settings.replace_context(
                store=attach_shards(self._settings.context.store, shards)
            )
            failures.append(json.dumps(run_work_item(self._items[row["item_index"]], settings)))
        return pa.table({"item_index": batch["item_index"], "failure": failures})


def build_dataset(submission: Submission, settings: WorkerSettings) -> ray.data.Dataset:
    """Return the lazy dataset of the results of `submission`.

    Reading and mapping request equal resources, so Ray Data fuses them: a shard goes from the store to
    the process that maps it, and never through the object store. Ray Data's own retries are off,
    because it would retry an item that crashes its worker without limit.
    """
    items, worker_count, options = submission.items, submission.worker_count, submission.demand.remote_options
    options |= {} if submission.demand.gpus else {"max_retries": 0}
    task_pool = ray.data.TaskPoolStrategy(worker_count)
    shards = ray.data.read_datasource(
        ShardDatasource(items, settings.context.store),
        compute=task_pool,
        override_num_blocks=len(items),
        ray_remote_args=dict(options),
    )
    options |= {"batch_size": None, "batch_format": "pyarrow"}
    if not submission.demand.gpus:
        # Tasks reuse Ray's CPU workers, which have imported torch and keep their last encoder.
        return shards.map_batches(ShardMapper(items, settings).__call__, compute=task_pool, **options)
    # With two tasks per actor, one reads the next item's shards while the other is on the GPU.
    task_count = 2 if len(items) >= 2 * worker_count else 1
    actor_pool = ray.data.ActorPoolStrategy(
        min_size=1,
        max_size=worker_count,
        initial_size=worker_count,
        max_tasks_in_flight_per_actor=task_count,
        max_concurrent_calls_per_actor=task_count,
    )
    return map_blocks_on_gpus(
        shards, ShardMapper, fn_constructor_args=(items, settings), compute=actor_pool, **options
    )


class DataRunner(StatelessRunner):
    """Runs a submission as one Ray Data pipeline."""

    def _run_submission(
        self, submission: Submission, settings: WorkerSettings, report_result: ReportResult
    ) -> None:
        results = build_dataset(submission, settings)
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for row in batch.to_pylist():
                fields = json.loads(row["failure"])
                report_result(submission.items[row["item_index"]], Failure(*fields) if fields else None)
