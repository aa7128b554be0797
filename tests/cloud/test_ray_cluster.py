"""`RayCluster` against an embedded Ray."""

import subprocess
import sys

import pytest

SCRIPT = """
from pathlib import Path

from rayprh.config import Resources
from rayprh.engine.cluster.nodes import RayCluster
from rayprh.engine.session import open_ray_session
from rayprh.store import Store

session = open_ray_session(None, Resources(cpus=1), Store("store").filesystem, Path("logs"))
with session, RayCluster() as cluster:
    import ray

    def list_groups():
        groups = ray.util.placement_group_table().values()
        return [(group["bundles"][0], group["state"]) for group in groups if group["state"] != "REMOVED"]

    (node,) = cluster.list_nodes()
    assert node.cpus == 1

    cluster.request_ddp_nodes(2)
    cluster.request_ddp_nodes(1)
    assert list_groups() == [({"rayprh_ddp": 1}, "PENDING")], list_groups()
    cluster.request_ddp_nodes(0)

    cluster.exclude_nodes([node])
    assert cluster._exclusions[node].wait(120)
    result = ray.remote(lambda: 1).remote()
    assert not ray.wait([result], timeout=1)[0]
    cluster.exclude_nodes([])
    assert ray.get(result, timeout=120) == 1

    assert list_groups() == []
    assert cluster.get_launch_error() is None
"""


@pytest.mark.integration
def test_requests_and_exclusions_are_created_and_cancelled(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True, timeout=600)
