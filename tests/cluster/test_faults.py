"""Slow fault-injection tests. RAYPRH_FAULTS sets the fault count; RAYPRH_SEED seeds their sampling."""

import os
import time

import pytest
from cluster.fault_injection import list_commits, run_with_faults, sample_faults
from cluster.studies import TINY_SWEEP_PATH, read_tables

pytestmark = [pytest.mark.integration, pytest.mark.slow]

FAULT_COUNT = int(os.environ.get("RAYPRH_FAULTS", "50"))
SEED = int(os.environ.get("RAYPRH_SEED", "0"))
OUTAGE_SECONDS = 120


def test_run_with_killed_workers_nodes_and_drivers_gives_reference_tables(shell, cluster, output, tmp_path):
    targets = ["worker", "worker", "node", "worker", "worker", "worker", "worker", "driver"]
    faults = sample_faults(list_commits(tmp_path / "reference"), FAULT_COUNT, targets, SEED)

    run_with_faults(shell, cluster.interceptor, faults, "--address", cluster.address)

    assert not any(faults.values())
    assert read_tables(output / "tiny") == read_tables(tmp_path / "reference" / "tiny")
    assert not [commit for commit in cluster.interceptor.commits if commit.was_committed]


def test_two_minute_s3_outage_fails_no_job(shell, aws, reference_output, output):
    store, start_times = aws.create_store(), []

    def get_error(method, path):
        if not start_times and method in ("PUT", "POST") and "/train/" in path:
            start_times.append(time.monotonic())
        return aws.UNAVAILABLE if start_times and time.monotonic() - start_times[0] < OUTAGE_SECONDS else None

    aws.get_error = get_error
    printed = shell.start_rayprh("run", TINY_SWEEP_PATH, "--storage", store).wait_for_exit()

    assert start_times
    assert "failed" not in printed
    assert read_tables(output / "tiny") == read_tables(reference_output / "tiny")
