"""Runs on one shared cluster: Ray's real autoscaler with local nodes, and moto as a mock of AWS."""

import json
import signal
import sys

import pytest
from cluster.processes import ROOT, wait_until
from cluster.servers import write_cluster_file
from cluster.studies import (
    TINY_SWEEP_PATH,
    assert_ddp_matches_reference,
    compute_study,
    copy_store,
    read_tables,
)

pytestmark = pytest.mark.integration

FULL_PAPER = [sys.executable, ROOT / "sweeps" / "full_paper.py"]


def test_smoke_preset_runs_as_job_after_detaching(shell, cluster, output, tmp_path):
    command = [*FULL_PAPER, "--preset", "smoke", "--address", cluster.url, "--storage", tmp_path / "store"]
    command += ["--set", "resources.threads=1"]
    assert not cluster.list_worker_nodes()
    first = shell.start_command(*command)
    first.wait_until(
        lambda: "on the cluster, with up to 2 cores and 1 GPUs" in first.output, "the job started"
    )
    first.process.send_signal(signal.SIGINT)
    assert "Detached" in first.wait_for_exit(130)

    printed = shell.start_command(*command).wait_for_exit()

    assert "already running" in printed
    assert "GPUs: 1 live" in printed
    assert [job["status"] for job in cluster.list_jobs()] == ["SUCCEEDED"]
    assert {row["model"] for row in read_tables(output / "smoke")["episodes"]} >= {
        "dinov2-s",
        "siglip",
        "oracle",
    }
    assert list(output.glob("smoke/tensorboard/train/*/events.*"))
    assert cluster.token not in printed + (output / "smoke" / "report.html").read_text()
    commits = cluster.interceptor.commits
    assert {commit.stage for commit in commits if commit.visible_gpus} >= {
        "encode",
        "train",
        "stitch",
        "plan",
    }
    assert {commit.node_type for commit in commits if commit.visible_gpus} == {"gpu"}
    assert {commit.node_type for commit in commits if commit.stage == "collect"} == {"cpu"}
    assert None not in {commit.node_type for commit in commits}, "work ran on the head node"


def test_torch_trainer_with_two_ranks_matches_one_worker(shell, cluster, reference_output, output):
    copy_store(reference_output, output, ["train"])
    overrides = ["resources.ddp.wall=2", "resources.gpus=0"]
    shell.start_rayprh(
        "run", TINY_SWEEP_PATH, "--address", cluster.address, overrides=overrides
    ).wait_for_exit()
    assert_ddp_matches_reference(output, reference_output)


def test_store_that_nodes_cannot_read_is_rejected_before_any_work(shell, cluster, tmp_path):
    # In the driver only, the path resolves to another directory, as it would on non-shared storage.
    (tmp_path / "sitecustomize.py").write_text(
        "from rayprh.store.filesystem import FileSystem\n"
        "FileSystem.get_path = lambda self, name: f'{self.uri}-on-the-driver/{name}'.rstrip('/')\n"
    )
    shell.environment["PYTHONPATH"] = f"{tmp_path}:{ROOT}"
    run = shell.start_rayprh("run", TINY_SWEEP_PATH, "--address", cluster.address, "--storage", "store")
    assert "cannot access the store" in run.wait_for_exit(2)
    assert not (tmp_path / "store").exists()


def test_invalid_token_prints_error_without_traceback(shell, cluster, tmp_path):
    shell.environment["RAY_AUTH_TOKEN"] = "0" * 64
    printed = shell.start_rayprh(
        "run", TINY_SWEEP_PATH, "--address", cluster.url, "--storage", tmp_path
    ).wait_for_exit(1)
    assert "cannot use the Jobs API" in printed
    assert "Traceback" not in printed


@pytest.mark.slow
def test_run_after_ray_up_uses_tunnel_and_bucket(shell, aws, cluster, reference_output, output, tmp_path):
    cluster_file = write_cluster_file(tmp_path, bucket="results", ssh_from="203.0.113.7/32")
    shell.start_command(
        "ray", "up", "--yes", "--disable-usage-stats", cluster_file, directory=ROOT
    ).wait_for_exit()
    assert "cannot reach the directory" in shell.start_rayprh(
        "run", TINY_SWEEP_PATH, "--storage", tmp_path
    ).wait_for_exit(2)
    failed_uploads = set()

    def fail_first_feature_upload(method, path):
        if method in ("PUT", "POST") and path.endswith(".npy") and path not in failed_uploads:
            failed_uploads.add(path)
            return aws.UNAVAILABLE
        return None

    aws.get_error = fail_first_feature_upload
    run = shell.start_rayprh("run", TINY_SWEEP_PATH)
    printed = run.wait_for_exit()

    assert failed_uploads
    assert not run.list_processes(), "the tunnel is still open"
    assert read_tables(output / "tiny") == read_tables(reference_output / "tiny")
    assert not (output / "store").exists()
    assert list(cluster.nodes_directory.glob("gpu-*/files/*")), "the training node has no cached features"
    published_text = printed + json.dumps(cluster.list_jobs()) + (output / "tiny" / "report.html").read_text()
    assert shell.environment["AWS_SECRET_ACCESS_KEY"] not in published_text
    assert "s3://results/store" in shell.start_rayprh("status", TINY_SWEEP_PATH).wait_for_exit()

    shell.start_command("ray", "down", "--yes", cluster_file, directory=ROOT).wait_for_exit()
    wait_until(lambda: not cluster.list_worker_nodes(), "the idle nodes are removed")
    reservations = aws.create_client("ec2").describe_instances()["Reservations"]
    assert [i["State"]["Name"] for r in reservations for i in r["Instances"]] == ["terminated"]
    aws.requests.clear()
    copy_store(reference_output, output)
    assert f"{output / 'store'} has all" in shell.start_rayprh("run", TINY_SWEEP_PATH).wait_for_exit()
    assert not aws.requests


@pytest.mark.slow
def test_smoke_preset_on_s3_gives_local_tables(shell, aws, cluster, output, tmp_path):
    options = ["--address", cluster.url, "--storage", aws.create_store(), "--set", "resources.threads=1"]
    shell.start_command(*FULL_PAPER, "--preset", "smoke", *options).wait_for_exit()
    compute_study("smoke", tmp_path / "local")
    assert read_tables(output / "smoke") == read_tables(tmp_path / "local" / "smoke")
