"""The simulated time and cost of the paper preset."""

import dataclasses

import pytest

from rayprh.engine.capacity import NodeGroup
from rayprh.engine.simulation.virtual_cluster import ClusterModel, create_reference_cluster
from rayprh.engine.timing import Loader

HOUR = 3600
NO_STARTUP_OR_INTERRUPTIONS = {"node_startup_seconds": 0, "interruptions_per_node_day": 0}


def get_main_results_time(result, env=None):
    jobs = [
        job
        for job in result.finish_times
        if job.tags.role in ("model", "stitch", "baseline") and not job.tags.seed
    ]
    return max(result.finish_times[job] for job in jobs if env in (None, job.tags.env))


def assert_all_jobs_finished(study, result):
    assert not result.failures
    assert set(result.finish_times) == {job for job in study.jobs if job.partitions}


def test_first_planning_result_is_within_2_hours(paper_run):
    assert min(time for job, time in paper_run.finish_times.items() if job.tags.role == "model") < 2 * HOUR


def test_main_results_are_within_16_hours(paper_run):
    assert get_main_results_time(paper_run) < 16 * HOUR


def test_all_jobs_finish_within_48_hours(paper, paper_run):
    assert_all_jobs_finished(paper, paper_run)
    assert paper_run.wall_seconds < 48 * HOUR


def test_billed_time_is_under_480_gpu_hours_without_startup_or_interruptions(paper, create_simulator):
    assert create_simulator(paper, rates=NO_STARTUP_OR_INTERRUPTIONS).run().gpu_seconds < 480 * HOUR


def test_billed_time_is_at_least_the_flops_at_the_assumed_rate(paper, paper_run):
    assert paper_run.gpu_seconds > sum(job.cost.flops for job in paper.jobs) / 40e12


def test_no_job_starts_before_its_dependencies_finish(paper_run):
    for job, start_time in paper_run.start_times.items():
        assert all(paper_run.finish_times.get(other, 0) <= start_time for other in job.dependencies), job


def test_small_environments_finish_before_the_largest(paper_run):
    assert get_main_results_time(paper_run, "wall") < get_main_results_time(paper_run, "pusht") / 2


def test_long_extended_trainings_start_after_all_main_trainings(paper_run):
    trainings = [job for job in paper_run.start_times if job.stage.name == "train" and job.tags.seed == 0]
    last_main_start = max(paper_run.start_times[job] for job in trainings if not job.continues)
    extended = [job for job in trainings if job.continues and paper_run.busy_seconds[job] > 2 * HOUR]
    assert min(paper_run.start_times[job] for job in extended) >= last_main_start


def test_only_the_longest_trainings_use_ddp_and_fill_one_node(paper_run):
    ddp_jobs = {job: count for job, count in paper_run.replica_counts.items() if count > 1}
    assert {(job.stage.name, job.tags.env, count) for job, count in ddp_jobs.items()} == {
        ("train", "pusht", 4)
    }
    assert {"dinov2-g", "dinov2-l"} <= {job.tags.model for job in ddp_jobs}
    assert "resnet18" not in {job.tags.model for job in ddp_jobs}


def test_ddp_across_one_gpu_nodes_with_a_serial_loader_is_ten_times_as_costly(open_preset, create_simulator):
    """Version 0.1.0: four ranks on four nodes, with one download per rank, where all-reduce uses Ethernet."""
    study = open_preset("paper", "resources.ddp.pusht=4", "resources.feature_disk_gb=4000")
    rates = NO_STARTUP_OR_INTERRUPTIONS | {"all_reduce_gb_per_second": 5 / 8}
    loader = Loader(stream_count=1, hash_count=2, shares_downloads=False)
    result = create_simulator(study, rates=rates, loader=loader).run()
    assert result.gpu_seconds > 4000 * HOUR
    assert result.wall_seconds > 300 * HOUR


def test_run_finishes_on_one_gpu_nodes_when_ddp_nodes_have_no_capacity(paper, create_simulator):
    cluster = dataclasses.replace(create_reference_cluster(), available_node_counts={"rayprh_ddp": 0})
    result = create_simulator(paper, cluster).run()
    assert_all_jobs_finished(paper, result)
    assert set(result.replica_counts.values()) == {1}
    assert any(
        "continues on one GPU" in text and "InsufficientInstanceCapacity" in text for text in result.notices
    )


@pytest.mark.parametrize("gpu_count", [1, 3])
def test_run_finishes_when_few_of_16_gpus_are_available(paper, create_simulator, gpu_count):
    available_counts = {"rayprh_ddp": 0, "rayprh_gpu": gpu_count}
    cluster = dataclasses.replace(create_reference_cluster(), available_node_counts=available_counts)
    result = create_simulator(paper, cluster).run()
    assert_all_jobs_finished(paper, result)
    assert result.peak_gpus == gpu_count
    assert result.gpu_seconds < 520 * HOUR
    assert any("requested GPUs are live" in text for text in result.notices)


def test_run_finishes_when_a_node_is_lost_every_two_hours(paper, create_simulator):
    result = create_simulator(paper, rates={"interruptions_per_node_day": 2.5}).run()
    assert result.interruption_count >= result.wall_seconds / (2 * HOUR)
    assert_all_jobs_finished(paper, result)


@pytest.mark.parametrize(
    "groups",
    [[NodeGroup(1, 8, 1)], [NodeGroup(4, 32, 4)], [NodeGroup(64, 8, 1), NodeGroup(4, 16, 0)]],
    ids=["workstation", "slurm", "64 GPUs"],
)
def test_run_finishes_on_fixed_nodes(paper, create_simulator, groups):
    cluster = ClusterModel(groups, is_autoscaled=False, is_store_remote=False)
    assert_all_jobs_finished(paper, create_simulator(paper, cluster).run())
