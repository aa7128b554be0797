"""`rayprh estimate`."""

import json
from pathlib import Path

import huggingface_hub.constants
import pytest

CLUSTER_PATH = Path(__file__).parents[2] / "cluster.yaml"


@pytest.fixture
def run_estimate(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("rayprh.engine.cluster.address.get_current_cluster_file", lambda: None)
    monkeypatch.setattr("rayprh.engine.capacity.count_local_gpus", lambda: 0)
    monkeypatch.setattr("rayprh.engine.capacity.count_local_cores", lambda: 2)
    options = ["--output", tmp_path, "--set", "resources.rates.core_gflops=80"]
    return lambda *arguments: run_command("estimate", *arguments, *options)


@pytest.fixture
def read_estimate(run_estimate):
    return lambda *arguments: json.loads(run_estimate(*arguments, "--json")[1])


def test_json_of_a_sweep_too_large_for_this_machine_describes_the_cluster(read_estimate, paper_run):
    estimate = read_estimate("paper")
    assert estimate["target"] == "cluster"
    assert estimate["gpu_hours"] == pytest.approx(paper_run.gpu_seconds / 3600)
    assert 0 < estimate["first_result_hours"] < estimate["main_results_hours"] < estimate["wall_hours"]
    assert estimate["dollars"] > 0.7 * estimate["gpu_hours"] + 0.3 * estimate["wall_hours"]
    assert estimate["total_flops"] > 1e19


def test_json_of_a_small_sweep_describes_this_machine(read_estimate):
    estimate = read_estimate("smoke")
    assert (estimate["target"], estimate["gpu_hours"]) == ("local", 0)
    assert estimate["targets"]["cluster"]["gpu_hours"] > 0


def test_cluster_estimate_stores_all_features_by_default(read_estimate, tmp_path):
    (path := tmp_path / "sweep.yaml").write_text("{worlds: [wall], encoders: [dinov2-g]}")
    estimate = read_estimate(path, "--address", CLUSTER_PATH)
    assert estimate["stages"]["encode"]["disk_bytes"] == 1920 * 50 * 196 * 1536 * 2 > 50e9


def test_one_gpu_is_simulated_as_a_workstation(read_estimate):
    estimate = read_estimate("smoke", "--set", "resources.gpus=1")
    assert (estimate["target"], estimate["head_dollars"], estimate["storage_dollars_per_month"]) == (
        "local",
        0,
        0,
    )
    assert estimate["gpu_hours"] > 0


def test_cluster_file_is_simulated(read_estimate):
    assert read_estimate("smoke", "--address", CLUSTER_PATH)["target"] == "cluster"


def test_text_states_rates_and_costs(run_estimate):
    exit_code, output = run_estimate("smoke", "--set", "resources.rates.gpu_tflops=123")
    assert exit_code == 0
    for expected in (
        "GPU-hours billed",
        "123 TFLOP/s",
        "the head node $",
        "a month",
        "one machine with 2 cores",
    ):
        assert expected in output


def test_text_warns_if_estimate_exceeds_max_dollars(run_estimate):
    assert "will stop the run" in run_estimate("smoke", "--set", "resources.max_dollars=0.01")[1]


@pytest.mark.parametrize(
    ("address", "message"),
    [("auto", "`local` or a cluster file"), ("absent.yaml", "cannot read the cluster file")],
)
def test_invalid_address_is_rejected(run_estimate, address, message):
    exit_code, output = run_estimate("smoke", "--address", address)
    assert exit_code != 0
    assert message in output
