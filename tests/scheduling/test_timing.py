"""The timing model against manually calculated values."""

import pytest

from rayprh.config import Resources
from rayprh.config.base import Spec
from rayprh.engine.capacity import Demand
from rayprh.engine.timing import Loader, TimingModel
from rayprh.stages.job import CostEstimate, Job, JobTags, Stage

ONE_GPU = Demand(1, 1, 2)


def create_training(feature_bytes=0.0, **cost):
    stage, tags = Stage("train", startup_seconds=0), JobTags("env")
    features = Job(stage, "", Spec(), ("shard",), cost=CostEstimate(disk_bytes=feature_bytes), tags=tags)
    cost = CostEstimate(gpu_fraction=1, epochs=10, **cost)
    return Job(stage, "", Spec(), ("epoch",), {"features": features}, cost, tags=tags)


def estimate_seconds(job, replica_count=1, is_store_remote=True, **loader):
    timing = TimingModel(Resources(), is_store_remote, Loader(**loader))
    return timing.estimate_job_seconds(job, ONE_GPU, replica_count)


@pytest.mark.parametrize(
    ("gpu_seconds", "efficiency", "expected_seconds"), [(3900, 1, 1000), (3900, 0.8, 1250), (100, 1, 100)]
)
def test_ddp_divides_time_down_to_the_dispatch_time(gpu_seconds, efficiency, expected_seconds):
    job = create_training(flops=gpu_seconds * 40e12, seconds=100, dispatch_seconds=100)
    timing = TimingModel(Resources(rates={"ddp_efficiency": efficiency}), is_store_remote=False)
    assert timing.estimate_job_seconds(job, ONE_GPU, 4) == pytest.approx(expected_seconds)


def test_all_reduce_limits_a_training_with_large_gradients():
    job = create_training(flops=40e12, gradient_bytes=1000 * 10e9)
    assert estimate_seconds(job, 4, is_store_remote=False) == pytest.approx(1500)


def test_serial_loader_that_hashes_twice_reads_58_mb_per_second():
    seconds = estimate_seconds(create_training(1e12), stream_count=1, hash_count=2)
    assert 10 * 1e12 / seconds == pytest.approx(58e6, rel=0.01)


def test_concurrent_loader_is_limited_by_the_cache_disk():
    assert 10 * 1e12 / estimate_seconds(create_training(1e12)) == pytest.approx(250e6, rel=0.01)


def test_features_that_fit_in_the_cache_are_downloaded_once():
    seconds = estimate_seconds(create_training(50e9), stream_count=1, hash_count=2)
    assert seconds == pytest.approx(50e9 / 58.4e6 + 9 * 50e9 / 250e6, rel=0.01)


def test_modeled_stream_count_equals_the_loaders():
    from rayprh.data.feature_loader import LOAD_THREADS

    assert Loader().stream_count == LOAD_THREADS
