"""Runs of the command on an embedded Ray. tests/engine covers the failure logic without processes."""

import io
import json
import re
import signal
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from cluster.fault_injection import list_commits, run_with_faults, sample_faults
from cluster.processes import list_listening_addresses, wait_until
from cluster.studies import (
    TINY_SWEEP_PATH,
    assert_ddp_matches_reference,
    compute_study,
    copy_store,
    read_tables,
)
from cluster.write_interceptor import WriteInterceptor

pytestmark = pytest.mark.integration

FAULTY_ENVS = """
import time
from rayprh.envs import make_env

class Raises(type(make_env("wall"))):
    def fail(self):
        raise ZeroDivisionError("solver diverged")

    def data_policy(self, rng):
        policy, states = super().data_policy(rng), []

        def act(state):
            states.append(state)
            if len(states) == 29:  # Exceeds the step count of the preflight check.
                self.fail()
            return policy(state)

        return act

class Hangs(Raises):
    def fail(self):
        time.sleep(3600)
"""


@pytest.fixture(scope="module")
def faulted_run(create_shell, tmp_path_factory):
    """A full run in which a Train worker (mid-epoch), an actor, a Tune trial and a Data task are killed."""
    directory = tmp_path_factory.mktemp("faulted")
    faults = sample_faults(list_commits(directory / "reference"), 4, ["worker"], seed=0)
    (user_file := directory / "runs" / "tiny" / "logs" / "console.log").parent.mkdir(parents=True)
    user_file.write_text("not written by rayprh")
    with create_shell(directory) as shell, closing(WriteInterceptor()) as interceptor:
        shell.environment |= interceptor.variables
        printed = run_with_faults(shell, interceptor, faults)
    assert not any(faults.values())
    return SimpleNamespace(
        directory=directory / "runs" / "tiny",
        reference_directory=directory / "reference" / "tiny",
        commits=interceptor.commits,
        printed=printed,
    )


def test_run_with_killed_workers_gives_reference_tables(faulted_run):
    assert read_tables(faulted_run.directory) == read_tables(faulted_run.reference_directory)
    assert "a worker was lost" in faulted_run.printed


def test_run_with_killed_workers_commits_no_partition_twice(faulted_run):
    assert not [commit for commit in faulted_run.commits if commit.was_committed]


def test_run_keeps_user_files_in_logs(faulted_run):
    assert (faulted_run.directory / "logs" / "console.log").read_text() == "not written by rayprh"


def test_train_metrics_are_written_to_log_file_and_tensorboard(faulted_run):
    (log_path,) = faulted_run.directory.glob("logs/run-*.log")
    assert re.search(r"train wall/.*: epoch 2, loss .*, validation loss", log_path.read_text())
    assert "finished collect" in log_path.read_text()
    assert "finished collect" not in faulted_run.printed
    assert {path.parents[1].name for path in faulted_run.directory.glob("tensorboard/*/*/events.*")} >= {
        "train",
        "stitch",
    }


def test_tune_results_hold_validation_loss_by_depth_and_width(faulted_run):
    paths = faulted_run.directory.glob("tune/stitch-*/*/result.json")
    results = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    actual = {(r["config"]["depth"], r["config"]["width"]): r["val_loss"] for r in results if "val_loss" in r}
    rows = read_tables(faulted_run.directory)["stitch_trials"]
    assert actual == {(row["depth"], row["width"]): row["val_loss"] for row in rows}


def test_run_listens_on_loopback_and_sigint_leaves_no_process(shell, interceptor, reference_output, output):
    copy_store(reference_output, output, ["train"])
    blocked, resume = interceptor.block_stage("train", allowed_count=1)
    run = shell.start_rayprh("run", TINY_SWEEP_PATH)
    run.wait_until(lambda: blocked, "training started")
    addresses = list_listening_addresses(run.list_processes())
    run.process.send_signal(signal.SIGINT)
    printed = run.wait_for_exit(130)
    resume.set()

    wait_until(lambda: not run.list_processes(), "the killed processes exit", timeout_seconds=30)
    assert {address.is_loopback for address in addresses} == {True}
    assert "Traceback" not in printed


def test_run_resumes_on_two_actors_after_driver_sigkill(shell, interceptor, reference_output, output):
    copy_store(reference_output, output, ["plan"])
    blocked, resume = interceptor.block_stage("plan", allowed_count=3)
    run = shell.start_rayprh("run", TINY_SWEEP_PATH)
    run.wait_until(lambda: blocked, "planning started")
    run.process.kill()
    wait_until(lambda: not psutil.pid_exists(blocked[0].pid), "the worker exits with the driver")
    run.close()
    resume.set()
    interceptor.reset()
    # Each actor waits for the other at its first episode, so neither runs every work item.
    interceptor.on_commit = lambda _: wait_until(
        lambda: len({commit.pid for commit in interceptor.commits}) > 1, "both actors plan"
    )

    shell.start_rayprh("run", TINY_SWEEP_PATH, overrides=["resources.planning_actors=2"]).wait_for_exit()

    assert read_tables(output / "tiny") == read_tables(reference_output / "tiny")
    assert len(interceptor.commits) == len(list(reference_output.glob("store/plan/*/*.receipt"))) - 3
    assert len({commit.pid for commit in interceptor.commits}) == 2


def test_hung_environment_times_out_and_is_named(shell, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_ENVS)
    settings = {"episodes": 2, "steps": 30, "held_out": 0.5}
    envs = {name.lower(): {"simulator": f"faulty.py:{name}", **settings} for name in ("Raises", "Hangs")}
    (tmp_path / "encoder.py").write_text(
        (TINY_SWEEP_PATH.parents[2] / "examples" / "my_encoder.py").read_text()
    )
    sweep = {"extends": "smoke", "worlds": {"wall": False, **envs}, "encoders": ["encoder.py:Pixels"]}
    sweep |= {"resources": {"retries": 0, "call_timeout_seconds": 8}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))

    printed = shell.start_rayprh("run", "sweep.yaml").wait_for_exit(1)

    assert "FAILED collect raises: ZeroDivisionError: solver diverged" in printed
    assert re.search(
        r"FAILED collect hangs: timeout: Hangs.fail \(faulty.py:\d+\) .* within 8 seconds", printed
    )


def test_asha_stops_high_loss_training_and_rerun_does_not_resume_it(shell, output):
    # Equal priorities preserve this cell order on the single worker.
    overrides = ["grid={train.learning_rate: [3e-3, 1e-7]}", "tune={scheduler: asha}", "stitch.pairs=[]"]
    overrides += ["resources.cpus=1"]

    printed = shell.start_rayprh("run", TINY_SWEEP_PATH, overrides=overrides).wait_for_exit()

    (stop_line,) = [line for line in printed.splitlines() if "stopped by ASHA after epoch 1 of 2" in line]
    assert "1e-07" in stop_line
    assert "failed" not in printed.lower()
    assert len(list(output.glob("store/train/*/epoch-0002.receipt"))) == 1
    paths = output.glob("tiny/tune/train-*/*/params.json")
    assert {json.loads(path.read_text())["train.learning_rate"] for path in paths} == {3e-3, 1e-7}
    assert (
        "Nothing to compute"
        in shell.start_rayprh("run", TINY_SWEEP_PATH, overrides=overrides).wait_for_exit()
    )


def test_one_train_worker_runs_consecutive_trainings(shell, interceptor, reference_output, output):
    copy_store(reference_output, output)
    overrides = ["seeds=[0, 1, 2, 3]", "resources.trainings=1"]
    run = shell.start_rayprh("run", TINY_SWEEP_PATH, overrides=overrides)

    def list_final_commits():
        return [
            commit
            for commit in interceptor.commits
            if (commit.stage, commit.partition) == ("train", "epoch-0002")
        ]

    run.wait_until(lambda: len(list_final_commits()) == 3, "three trainings finish")
    run.process.terminate()
    run.wait_for_exit(143)
    assert len({commit.pid for commit in list_final_commits()}) == 1


def test_store_that_denies_writes_ends_run_with_its_error(shell, aws):
    store = aws.create_store()
    aws.get_error = lambda method, path: None if method in ("GET", "HEAD") else aws.ACCESS_DENIED
    printed = shell.start_rayprh("run", TINY_SWEEP_PATH, "--storage", store).wait_for_exit(1)
    assert "ACCESS_DENIED" in printed
    assert "Traceback" not in printed


@pytest.mark.slow
def test_max_dollars_stops_run_with_partial_report_and_no_process(shell, output):
    overrides = ["resources.max_dollars=1", "resources.dollars_per_cpu_hour=1000"]
    run = shell.start_rayprh("run", TINY_SWEEP_PATH, overrides=overrides)
    printed = run.wait_for_exit(1)
    wait_until(lambda: not run.list_processes(), "the killed processes exit", timeout_seconds=30)
    assert "resources.max_dollars is 1" in printed
    assert "Traceback" not in printed
    assert (output / "tiny" / "report.html").is_file()


@pytest.mark.slow
def test_non_finite_loss_fails_only_its_own_training(shell, reference_output, output):
    copy_store(reference_output, output, ["train"])
    encoders = "encoders=../../examples/my_encoder.py:Pixels,../../examples/my_encoder.py:Edges"
    study = compute_study(TINY_SWEEP_PATH, output, [encoders], stages=["encode"])
    (job,) = (job for job in study.jobs if job.stage.name == "encode" and "Edges" in job.label)
    features = np.load(io.BytesIO(study.get_artifact(job).read("train-00000", "features.npy")))
    np.save(nan_features := io.BytesIO(), features * np.nan)
    study.get_artifact(job).write("train-00000", {"features.npy": nan_features.getvalue()})

    printed = shell.start_rayprh("run", TINY_SWEEP_PATH, overrides=[encoders]).wait_for_exit(1)

    (failure,) = re.findall("FAILED .*", printed)
    assert re.match("FAILED train .*Edges.*nan", failure)
    assert "will be retried" not in printed
    assert read_tables(output / "tiny")["training"] == read_tables(reference_output / "tiny")["training"]


@pytest.mark.slow
def test_concurrent_sweeps_share_a_store(shell, interceptor, reference_output, output):
    def wait_for_both_trainings(commit):
        if commit.stage == "train":
            commits = interceptor.commits
            wait_until(lambda: len({c.pid for c in commits if c.stage == "train"}) > 1, "both sweeps train")

    interceptor.on_commit = wait_for_both_trainings
    runs = {
        name: shell.start_rayprh("run", TINY_SWEEP_PATH, overrides=[f"name={name}"])
        for name in ("first", "second")
    }
    for name, run in runs.items():
        run.wait_for_exit()
        assert read_tables(output / name) == read_tables(reference_output / "tiny")


@pytest.mark.slow
@pytest.mark.parametrize("feature_disk_gb", [0, 1])
def test_embedded_ddp_matches_one_worker(shell, interceptor, reference_output, output, feature_disk_gb):
    copy_store(reference_output, output, ["encode", "train"])
    blocked, resume = interceptor.block_stage("train", allowed_count=1)
    overrides = ["resources.ddp.wall=2", f"resources.feature_disk_gb={feature_disk_gb}"]
    run = shell.start_rayprh("run", TINY_SWEEP_PATH, overrides=overrides)
    run.wait_until(lambda: blocked, "training started")
    addresses = list_listening_addresses(run.list_processes())
    resume.set()
    run.wait_for_exit()

    assert {address.is_loopback for address in addresses} == {True}
    assert any(commit.stage == "encode" for commit in interceptor.commits) == bool(feature_disk_gb)
    assert_ddp_matches_reference(output, reference_output)
