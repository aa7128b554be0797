"""Kill workers, nodes and the driver just before chosen partition commits."""

import itertools
import random
import threading
from collections import defaultdict
from unittest.mock import patch

import psutil
from cluster.processes import TIMEOUT_SECONDS, kill_processes
from cluster.studies import TINY_SWEEP_PATH, compute_study

from rayprh.store import Artifact

CHECKPOINT_EVERY_STEP = "train.checkpoint_seconds=0"
_MAX_FAULTS_PER_COMMIT = 2


def list_commits(output):
    """Return the (stage, key, partition) of each commit of the tiny sweep, with step checkpoints."""
    with patch.object(Artifact, "write", autospec=True, side_effect=Artifact.write) as write:
        compute_study(TINY_SWEEP_PATH, output, [CHECKPOINT_EVERY_STEP])
    return [(call.args[0].stage, call.args[0].key, call.args[1]) for call in write.call_args_list]


def sample_faults(commits, fault_count, targets, seed):
    """Return the targets to kill at each commit. The first faults are mid-epoch, in planning and in Tune."""
    rng, commits_by_kind = random.Random(seed), defaultdict(list)
    for stage, key, partition in sorted(commits) * _MAX_FAULTS_PER_COMMIT:
        is_mid_epoch = stage == "train" and partition.startswith("step-")
        commits_by_kind["mid-epoch" if is_mid_epoch else stage].append((stage, key, partition))
    kinds = dict.fromkeys(["mid-epoch", "plan", "stitch", "encode", "collect", "train", "hidden"])
    assert all(commits_by_kind[kind] for kind in kinds)
    shuffled = [rng.sample(commits_by_kind[kind], len(commits_by_kind[kind])) for kind in kinds]
    interleaved = [commit for row in itertools.zip_longest(*shuffled) for commit in row if commit]
    assert len(interleaved) >= fault_count
    faults = defaultdict(list)
    for commit, target in zip(interleaved[:fault_count], itertools.cycle(targets)):
        faults[commit].append(target)
    return faults


def run_with_faults(shell, interceptor, faults, *arguments):
    """Run the tiny sweep, restarting each killed driver. Each injected fault is removed from `faults`."""
    lock = threading.Lock()

    def inject_fault(commit):
        with lock:
            targets = faults.get((commit.stage, commit.path.parent.name, commit.partition))
            if not targets:
                return
            processes = [psutil.Process(commit.pid)]
            if driver.process.poll() is not None:  # This worker belongs to a killed driver.
                return kill_processes(processes)
            target = targets.pop()
            print(f"killing the {target} at {commit.stage} {commit.partition}")
            if target == "node":
                raylet = psutil.Process(int(commit.raylet_pid))
                processes += [raylet, *raylet.children(recursive=True)]
            elif target == "driver":
                driver.process.kill()
                driver.process.wait()
            kill_processes(processes)

    interceptor.on_commit = inject_fault
    for _ in range(sum(targets.count("driver") for targets in faults.values()) + 1):
        driver = shell.start_rayprh("run", TINY_SWEEP_PATH, *arguments, overrides=[CHECKPOINT_EVERY_STEP])
        if driver.process.wait(TIMEOUT_SECONDS) >= 0:
            break
    return driver.wait_for_exit()
