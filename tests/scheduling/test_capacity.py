"""Cluster limits, and the resources that each job requests."""

from pathlib import Path

import pytest
import yaml

from rayprh.config import Resources
from rayprh.engine.capacity import Capacity, NodeGroup
from rayprh.engine.cluster.nodes import parse_node_groups
from rayprh.engine.simulation.virtual_cluster import (
    ClusterModel,
    create_local_cluster,
    create_reference_cluster,
    parse_cluster_model,
)
from rayprh.errors import InputError

CLUSTER_FILE = yaml.safe_load((Path(__file__).parents[2] / "cluster.yaml").read_text())
REFERENCE = Capacity.from_node_groups(create_reference_cluster().groups, Resources())


def test_reference_cluster_equals_the_cluster_file():
    assert parse_cluster_model(CLUSTER_FILE) == create_reference_cluster()


@pytest.mark.parametrize(("max_workers", "cpus", "gpus"), [(24, 64, 16), (17, 16, 16), (2, 14, 2)])
def test_capacity_respects_max_workers_and_ignores_fallback_types(max_workers, cpus, gpus):
    capacity = Capacity.from_node_groups(
        parse_node_groups(CLUSTER_FILE | {"max_workers": max_workers}), Resources()
    )
    assert (capacity.cpus, capacity.gpus) == (cpus, gpus)


@pytest.mark.parametrize(
    ("group", "settings", "message"),
    [
        (NodeGroup(1, 0, 0), {}, "no node with a CPU"),
        (NodeGroup(1, 2, 0), {"gpus": 1}, "can have no GPU"),
        (NodeGroup(1, 2, 0), {"threads": 4}, "can have 2 cores"),
    ],
)
def test_unsatisfiable_resources_are_rejected(group, settings, message):
    with pytest.raises(InputError, match=message):
        Capacity.from_node_groups([group], Resources(**settings))


@pytest.mark.parametrize("stage", ["encode", "train", "stitch", "diagnose", "hidden"])
def test_model_stages_request_a_gpu(paper, stage):
    assert {REFERENCE.get_demand(job).pool for job in paper.jobs if job.stage.name == stage} == {"gpu"}


def test_collection_and_statistics_request_cpu_nodes(paper):
    jobs = [job for job in paper.jobs if job.stage.name in ("collect", "graphs", "align")]
    assert {tuple(REFERENCE.get_demand(job).bundle) for job in jobs} == {("CPU", "rayprh_cpu")}


@pytest.mark.parametrize(("model", "expected_gpus"), [("dinov2-s", 1), ("resnet18", 0.25)])
def test_training_reserves_a_gpu_fraction_by_model_size(paper, model, expected_gpus):
    job = next(job for job in paper.jobs if job.stage.name == "train" and job.tags[:2] == ("wall", model))
    assert REFERENCE.get_demand(job).bundle == dict.fromkeys(["CPU", "GPU", "rayprh_gpu"], expected_gpus)


@pytest.mark.parametrize(
    ("cluster", "expected_count"),
    [
        (create_local_cluster(2), 2),
        (create_reference_cluster(), 3),
        (ClusterModel([NodeGroup(16, 8, 1)]), 1),
    ],
)
def test_requested_ddp_size_is_limited_to_one_node(open_preset, create_simulator, cluster, expected_count):
    result = create_simulator(open_preset("smoke", "resources.ddp.wall=3"), cluster).run()
    assert {count for job, count in result.replica_counts.items() if job.stage.name == "train"} == {
        expected_count
    }


def test_no_training_uses_ddp_without_auto_ddp(paper, create_simulator):
    assert set(create_simulator(paper, settings={"auto_ddp": False}).run().replica_counts.values()) == {1}
