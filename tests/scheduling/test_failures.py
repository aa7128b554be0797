"""The scheduler's handling of failures, budgets and slow stages, on a virtual clock."""

import dataclasses

import pytest

from rayprh.engine.capacity import NodeGroup
from rayprh.engine.scheduling.protocols import BudgetExceededError
from rayprh.engine.simulation.virtual_cluster import ClusterModel, create_local_cluster
from rayprh.engine.timing import TimingModel
from rayprh.engine.work_items import Failure

ERROR = Failure("error", "injected", "")
FOUR_GPU_NODES = ClusterModel([NodeGroup(4, 8, 1), NodeGroup(1, 16, 0)], is_autoscaled=False)


def find_training(study, env="wall"):
    return next(job for job in study.jobs if job.stage.name == "train" and job.tags.env == env)


def find_independent_jobs(study, first_job):
    descendants = {first_job}
    for job in study.jobs:
        if descendants.intersection(job.dependencies):
            descendants.add(job)
    return {job for job in study.jobs if job.partitions} - descendants


def fail_job(target, failure, attempt_times):
    def inject_failure(item, node_id, time):
        if item.job is not target:
            return None
        attempt_times.append(time)
        return failure

    return inject_failure


@pytest.mark.parametrize("stage", ["encode", "train"])
def test_failed_job_blocks_only_its_dependents(paper, create_simulator, stage):
    target = next(job for job in paper.jobs if (job.stage.name, job.tags.env) == (stage, "pusht"))
    result = create_simulator(paper, inject_failure=fail_job(target, Failure("final", "", ""), [])).run()
    assert list(result.failures) == [target]
    assert set(result.finish_times) == find_independent_jobs(paper, target)


def test_stopped_job_skips_its_dependents_and_is_not_a_failure(smoke, create_simulator):
    target = find_training(smoke)
    simulator = create_simulator(smoke, inject_failure=fail_job(target, Failure("stopped", "", ""), []))
    result = simulator.run()
    assert (result.failures, simulator.scheduler.stopped_jobs) == ({}, {target})
    assert set(result.finish_times) == find_independent_jobs(smoke, target)


@pytest.mark.parametrize(
    ("kind", "expected_count"), [("final", 1), ("corrupt", 1), ("error", 3), ("lost", 9)]
)
def test_attempt_count_depends_on_failure_kind(smoke, create_simulator, kind, expected_count):
    inject_failure = fail_job(find_training(smoke), Failure(kind, "", ""), attempt_times := [])
    create_simulator(smoke, create_local_cluster(2), inject_failure=inject_failure).run()
    assert len(attempt_times) == expected_count


@pytest.mark.parametrize(("delay_seconds", "should_succeed"), [(None, True), (1, False)])
def test_default_backoff_exceeds_a_150_second_outage(smoke, create_simulator, delay_seconds, should_succeed):
    result = create_simulator(
        smoke,
        FOUR_GPU_NODES,
        settings={"retry_delay_seconds": delay_seconds},
        inject_failure=lambda item, node_id, time: ERROR if time < 150 else None,
    ).run()
    assert (not result.failures) == should_succeed


def test_node_that_fails_every_item_is_excluded_and_fails_no_job(open_preset, create_simulator):
    result = create_simulator(
        open_preset("paper", "worlds=[wall]", "stitch.worlds=[wall]"),
        FOUR_GPU_NODES,
        inject_failure=lambda item, node_id, time: ERROR if node_id == "node-1" else None,
    ).run()
    assert not result.failures
    assert any(text.startswith("excluding node node-1") for text in result.notices)


def test_only_node_is_never_excluded(smoke, create_simulator):
    result = create_simulator(
        smoke,
        create_local_cluster(2),
        inject_failure=lambda item, node_id, time: ERROR if item.job.stage.name == "train" else None,
    ).run()
    assert len(result.failures) >= 3
    assert not result.notices


def test_run_stops_at_max_dollars(paper, create_simulator):
    simulator = create_simulator(paper, settings={"max_dollars": 50})
    with pytest.raises(BudgetExceededError, match=r"resources\.max_dollars is 50"):
        simulator.run()
    assert 50 <= simulator.scheduler.monitor.dollars < 52  # The simulation checks at least every 10 minutes.


def test_fixed_cluster_cost_equals_price_times_wall_time(smoke, create_simulator):
    simulator = create_simulator(smoke, FOUR_GPU_NODES)
    hours = simulator.run().wall_seconds / 3600
    assert simulator.scheduler.monitor.dollars == pytest.approx(hours * (4 * 0.7 + 16 * 0.02))


def test_no_throughput_warning_at_the_estimated_rates(paper_run):
    assert not [text for text in paper_run.notices if "is taking" in text]


@pytest.mark.parametrize("stage", ["encode", "plan", "train"])
def test_throughput_warning_names_a_slow_stage(paper, create_simulator, stage):
    class SlowTiming(TimingModel):
        def estimate_job_seconds(self, job, demand, replica_count):
            return super().estimate_job_seconds(job, demand, replica_count) * (
                3 if job.stage.name == stage else 1
            )

    simulator = create_simulator(paper, settings={"max_dollars": 30})
    simulator.timing = SlowTiming(
        **{f.name: getattr(simulator.timing, f.name) for f in dataclasses.fields(TimingModel)}
    )
    with pytest.raises(BudgetExceededError):  # The warning must be logged before max_dollars=30 is reached.
        simulator.run()
    assert {text.split()[1] for text in simulator.result.notices if "is taking" in text} == {stage}
