"""Worker reuse, shard preloading and placement, without a Ray cluster."""

from unittest.mock import Mock

import pytest
from cluster.studies import copy_store

from rayprh.engine.capacity import Demand
from rayprh.engine.runners import pool
from rayprh.engine.runners.actors import PlanningActor
from rayprh.engine.runners.shard_reader import attach_shards, read_input_shards
from rayprh.engine.runners.train import build_scaling_config
from rayprh.engine.scheduling.protocols import Submission
from rayprh.engine.work_items import Failure, WorkItem
from rayprh.stages.context import StageContext
from rayprh.store import ChecksumError

CPU, GPU = Demand(1, 0, 1), Demand(1, 1, 2)


class StubPoolRunner(pool.PoolRunner):
    def __init__(self, is_embedded):
        super().__init__(Mock(), is_embedded)
        self.workers, self.results = [], []

    def _create_worker(self, request, world_size):
        self.workers.append(Mock(request=request, **{"run_item.side_effect": lambda *_: self.results.pop()}))
        return self.workers[-1]

    def run_job(self, job, demand, failure=None):
        submission = Submission([WorkItem(job, job.partitions)], demand, 1)
        self.results.append(failure)
        run_submission = self.prepare(submission)
        self.release_idle()
        run_submission(Mock())
        self.release(submission)


def list_jobs(study, stage):
    return [job for job in study.jobs if job.stage.name == stage]


def test_pool_reuses_worker_for_consecutive_jobs(open_tiny_study):
    runner = StubPoolRunner(is_embedded=False)
    for job in list_jobs(open_tiny_study(), "plan"):
        runner.run_job(job, GPU)
    assert [worker.run_item.call_count for worker in runner.workers] == [3]


def test_pool_replaces_worker_whose_item_failed(open_tiny_study):
    runner, job = StubPoolRunner(is_embedded=False), open_tiny_study().jobs[0]
    runner.run_job(job, GPU, Failure("error", "CUDA error", ""))
    runner.run_job(job, GPU)
    assert [worker.close.called for worker in runner.workers] == [True, False]


@pytest.mark.parametrize(
    ("is_embedded", "demand", "is_kept"), [(True, CPU, True), (True, GPU, False), (False, CPU, False)]
)
def test_pool_keeps_only_idle_workers_that_reserve_nothing(open_tiny_study, is_embedded, demand, is_kept):
    runner = StubPoolRunner(is_embedded)
    runner.run_job(open_tiny_study().jobs[0], demand)
    runner.release_idle()
    assert (runner.workers[0].request.amount == 0) == is_kept
    assert runner.workers[0].close.called != is_kept


def test_pool_closes_worker_after_max_idle_time(open_tiny_study, monkeypatch):
    runner = StubPoolRunner(is_embedded=True)
    runner.run_job(open_tiny_study().jobs[0], CPU)
    monkeypatch.setattr(pool, "MAX_IDLE_SECONDS", -1)
    runner.release_idle()
    assert runner.workers[0].close.called


def test_planning_actor_loads_state_once_per_job(reference_output, open_tiny_study, tmp_path):
    copy_store(reference_output, tmp_path)
    actor, context = PlanningActor(), StageContext((study := open_tiny_study()).store, use_gpu=False)
    first, second = list_jobs(study, "plan")[:2]
    states = [actor.get_job_state(job, context) for job in (first, first, second)]
    assert states[0] is states[1] is not states[2]
    assert actor.job_state is states[2]


def test_ddp_ranks_are_packed_on_one_node():
    config = build_scaling_config(GPU, world_size=4)
    assert (config.placement_strategy, config.num_workers, config.use_gpu) == ("STRICT_PACK", 4, True)


@pytest.mark.parametrize("stage", ["encode", "graphs"])
def test_stage_computes_from_preloaded_shards_alone(reference_output, open_tiny_study, tmp_path, stage):
    store_directory = copy_store(reference_output, tmp_path, [stage])
    job = list_jobs(study := open_tiny_study(), stage)[0]
    shards = read_input_shards(WorkItem(job, job.partitions), study.store)
    assert shards
    for path in shards:
        (store_directory / path).unlink()

    StageContext(attach_shards(study.store, shards), use_gpu=False, threads=1).run(job, job.partitions)

    actual, expected = (
        sorted(root.glob(f"store/{stage}/{job.key}/files/*")) for root in (tmp_path, reference_output)
    )
    assert [path.name for path in actual] == [path.name for path in expected]  # Names include checksums.


def test_corrupt_preloaded_shard_fails_its_checksum(reference_output, open_tiny_study, tmp_path):
    copy_store(reference_output, tmp_path, ["encode"])
    (job,) = list_jobs(study := open_tiny_study(), "encode")
    shards = dict.fromkeys(read_input_shards(WorkItem(job, job.partitions), study.store), b"truncated")
    with pytest.raises(ChecksumError):
        StageContext(attach_shards(study.store, shards), use_gpu=False).run(job, job.partitions)
