"""Training time to the final validation loss of rayprh 0.1.0's `laptop` recipe, and planning success.

Both recipes train dinov2-s on the same episodes, and plan with `laptop`'s planner. The fast recipe's
schedule depends on its length, so it is trained again with one more epoch until it reaches that loss, and
the last training is reported. Set RAYPRH_STORAGE to reuse the encoded features.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, require_valid, run_pending_jobs
from rayprh.metrics.intervals import paired_difference
from rayprh.planning import run_episodes
from rayprh.study import Study

BASELINE_HISTORIES = {"wall": 1, "pointmaze": 3, "pusht": 3}
BASELINE_EPOCH_COUNT, TASK_COUNT, ENCODER = 10, 50, "dinov2-s"
BASELINE_RECIPE = (
    "model={conditioning_mlp_dim: null, learn_skip_gain: false}",
    "train={optimizer: adamw, learning_rate: 1e-3, schedule: constant, warmup_steps: 0}",
    f"train={{max_gradient_norm: null, epochs: {BASELINE_EPOCH_COUNT}}}",
)
OVERRIDES = (
    "name=benchmark",
    f"encoders={ENCODER}",
    "seeds=[0]",
    "train.keep=[]",
    "controls={second_seed: false, shuffled_actions: false}",
    "plan.seed=2024",
)


def train_model(study: Study) -> tuple[float, float]:
    """Train the only model of `study`, and return the seconds and its final validation loss."""
    ((job, seconds),) = run_pending_jobs(study, ["train"]).items()
    return seconds, study.get_artifact(job).read_metadata(job.partitions[-1]).info["history"][-1]["val_loss"]


def evaluate_model(study: Study, env: str) -> list[bool]:
    """Return whether the model of `study` solves each task."""
    policy, tasks = study.agent(env, ENCODER), study.load_tasks(env)
    results = dict(run_episodes(study.open_env(env), policy, tasks, study.sweep.plan.replans))
    return [results[index].solved for index in range(len(tasks))]


def compare_recipes(env: str) -> Row:
    """Run both recipes in a new store, which links to the features of the default one."""
    overrides = [*OVERRIDES, f"worlds={env}", f"worlds.{env}.tasks={TASK_COUNT}"]
    feature_study = Study.open("laptop", overrides)
    run_pending_jobs(feature_study, ["collect", "encode"])
    with tempfile.TemporaryDirectory() as directory:
        for stage in ("collect", "encode"):
            Path(directory, stage).symlink_to(feature_study.store.filesystem.get_path(stage))
        baseline_overrides = [*BASELINE_RECIPE, f"worlds.{env}.history={BASELINE_HISTORIES[env]}"]
        baseline = Study.open("laptop", [*overrides, *baseline_overrides], directory)
        baseline_seconds, baseline_loss = train_model(baseline)
        for epoch_count in range(1, BASELINE_EPOCH_COUNT + 1):
            study = Study.open("laptop", [*overrides, f"train.epochs={epoch_count}"], directory)
            seconds, loss = train_model(study)
            if loss <= baseline_loss:
                break
        require_valid(loss <= baseline_loss, f"the loss in {env} is {loss}, above {baseline_loss}")
        solved, baseline_solved = evaluate_model(study, env), evaluate_model(baseline, env)
    difference = paired_difference(solved, baseline_solved)
    return {
        "case": f"{env}, {epoch_count} epochs, {TASK_COUNT} tasks",
        "seconds": seconds,
        "ratio": baseline_seconds / seconds,
        "val_loss": loss,
        "baseline_val_loss": baseline_loss,
        "success": float(np.mean(solved)),
        "baseline_success": float(np.mean(baseline_solved)),
        "difference_low": difference.low,
        "difference_high": difference.high,
    }


def run() -> Iterator[Row]:
    """Yield one row per environment."""
    return map(compare_recipes, BASELINE_HISTORIES)
