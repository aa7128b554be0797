"""The tests' autoscaled cluster and S3 server, with their rates measured for `rayprh estimate`."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rayprh.engine.capacity import count_local_cores

_REQUEST_COUNT = 20
_NODE_STARTUP_SCRIPT = """
import sys, time, ray
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
start_time = time.monotonic()
ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
print(time.monotonic() - start_time)
"""


class Target(NamedTuple):
    """The `--address` of `rayprh estimate` and `rayprh run`, and their shared options and environment."""

    estimate_address: str
    run_address: str
    options: Sequence[str] = ()
    environment: Mapping[str, str] | None = None


def _measure_request_seconds(aws: Any) -> float:
    client, durations = aws.create_client("s3"), []
    bucket = client.list_buckets()["Buckets"][0]["Name"]
    for _ in range(_REQUEST_COUNT):
        start_time = time.monotonic()
        client.put_object(Bucket=bucket, Key="probe", Body=b"0")
        durations.append(time.monotonic() - start_time)
    return statistics.median(durations)


@contextlib.contextmanager
def start_calibrated_cluster() -> Iterator[Target]:
    """Start a head that launches up to one single-core node per core, and yield it without live nodes."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from cluster.processes import create_isolated_environment, wait_until
    from cluster.servers import AutoscaledCluster, MockAws

    from rayprh.engine.simulation.estimate import measure_core_rate

    node_types = {"cpu": (count_local_cores(), {"CPU": 1, "rayprh_cpu": 1})}
    with (
        tempfile.TemporaryDirectory() as home,
        contextlib.closing(MockAws()) as aws,
        contextlib.closing(AutoscaledCluster(aws, node_types, fork_workers=False)) as cluster,
    ):
        cluster.wait_for_head()
        environment = create_isolated_environment(Path(home))
        environment |= {
            "AWS_ENDPOINT_URL": aws.url,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": cluster.token,
        }
        storage, probe = aws.create_store(), [sys.executable, "-c", _NODE_STARTUP_SCRIPT, cluster.address]
        rates = {
            "node_startup_seconds": float(subprocess.check_output(probe, env=environment)),
            "s3_latency_seconds": _measure_request_seconds(aws),
            "interruptions_per_node_day": 0,
        }
        wait_until(lambda: not cluster.list_worker_nodes(), "the idle node is removed")
        rates["core_gflops"] = measure_core_rate() / 1e9
        print(", ".join(f"{name} {value:.3g}" for name, value in rates.items()), flush=True)
        options = [f"--set=resources.rates.{name}={value}" for name, value in rates.items()]
        yield Target(str(cluster.config_path), cluster.url, [*options, "--storage", storage], environment)
