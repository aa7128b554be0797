"""Planning settings in a study: cache keys, validation, stored results and the example sweeps."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest

from rayprh.errors import InputError
from rayprh.report import build_report
from rayprh.study import Study
from rayprh.study.status import StudyStatus
from rayprh.study.table_writer import write_tables

EXAMPLES = Path(__file__).parents[2] / "examples"
# These replace the examples' pretrained encoders and sizes.
SMALL_MODEL = (
    "encoders=[my_encoder.py:Pixels]",
    "features={patches: 2, grid: 2}",
    "model={depth: 1, inner_width: 16, mlp_dim: 16, heads: 1}",
    "train={epochs: 1}",
    "controls={second_seed: false, without_proprio_cost: false, diagnosis_tasks: 0}",
    "controls={shuffled_actions: false, interchange: false}",
    "plan={tasks: 2, replans: 2}",
    "align={k: 2, other_k: [], null_draws: 20, dynamics: false, probes: false, flatten: false}",
    "predictions.decoder=false",
)
PLANNING_STAGES = ("collect", "encode", "train", "plan")


def get_plan_jobs(study):
    return {
        job.tags.model if job.tags.role == "baseline" else job.tags.role: job
        for job in study.jobs
        if job.stage.name == "plan"
    }


def read_info(study, job):
    return study.get_artifact(job).read_metadata(job.partitions[0]).info


@pytest.mark.parametrize(
    ("override", "changed_jobs"),
    [
        ("plan.execute_steps=5", set()),
        ("plan.warm_start=false", set()),
        ("plan.execute_steps=2", {"random", "no-op", "oracle", "model", "stitch"}),
        ("worlds.puck.goal_steps=5", {"random", "no-op", "oracle", "model", "stitch"}),
        ("plan.planner.tolerance=0.1", {"oracle", "model", "stitch"}),
        ("plan.planner.screening=2", {"oracle", "model", "stitch"}),
        ("plan.objective=my_solver.py:RunningCost", {"model", "stitch"}),
    ],
)
def test_setting_changes_only_the_keys_that_it_affects(example, tmp_path, override, changed_jobs):
    before, after = get_plan_jobs(example(tmp_path)), get_plan_jobs(example(tmp_path, override))
    assert {name for name in before if before[name].key != after[name].key} == changed_jobs


def test_solver_key_depends_on_code_and_not_on_directory(example, tmp_path):
    def compute_key(path):
        return get_plan_jobs(example(tmp_path, f"plan.planner={path}:PredictiveSampling"))["model"].key

    copy = Path(shutil.copy(EXAMPLES / "my_solver.py", tmp_path))
    assert compute_key(copy) == compute_key("my_solver.py")
    copy.write_text(copy.read_text().replace("0.85", "0.5"))
    assert compute_key(copy) != compute_key("my_solver.py")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("plan.execute_steps=6", "exceeds horizon=5"),
        ("worlds.puck.goal_steps=20", "less than the episode length"),
        ("worlds.puck.oracle=gradient", "simulators have no gradients"),
        ("plan.objective=cosine", "expected FILE.py:CLASS"),
        ("plan.planner=my_solver.py:Missing", "defines no 'Missing'"),
        ("plan.planner={name: 'my_solver.py:PredictiveSampling', arguments: {decy: 1}}", "decy"),
    ],
)
def test_invalid_setting_raises_when_the_study_opens(example, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        example(tmp_path, override)


def test_oracle_uses_a_sampling_solver_when_models_use_gradients(example, tmp_path):
    assert get_plan_jobs(example(tmp_path, "plan.planner=gradient"))["oracle"].spec.planner.name == "fast"


@pytest.mark.parametrize(("env", "has_controller"), [("pusht", True), ("rope", False)])
def test_proprio_baseline_exists_only_with_a_controller(example, tmp_path, env, has_controller):
    study = example(tmp_path, f"worlds=[{env}]", "plan.baselines=[proprio]")
    assert ("proprio" in get_plan_jobs(study)) == has_controller


@pytest.mark.parametrize("env", ["rope", "granular"])
def test_tabletop_oracle_has_as_many_pushes_as_models(example, tmp_path, env):
    jobs = get_plan_jobs(example(tmp_path, f"worlds=[{env}]", "plan.replans=7"))
    assert jobs["oracle"].spec.replans == jobs["model"].spec.replans == 7


@pytest.mark.integration
def test_pusht_episode_stores_partial_plans_and_extra_columns(example, compute, tmp_path):
    overrides = [
        "worlds=[pusht]",
        "worlds.pusht={episodes: 2, steps: 30, frame_stride: 5, history: 1}",
        *SMALL_MODEL,
    ]
    overrides += ["plan={baselines: [], tasks: 1, execute_steps: 2, objective: 'my_solver.py:RunningCost'}"]
    compute(study := example(tmp_path, "stitch.pairs=[]", *overrides), PLANNING_STAGES)
    job = get_plan_jobs(study)["model"]
    info, actions = read_info(study, job), study.get_artifact(job).read(job.partitions[0], "actions.npy")
    plan_count = len(info["distances"]) - 1
    assert np.load(io.BytesIO(actions)).shape == (plan_count, 2 * 5, 2)
    assert info["rollouts"] == plan_count * sum(job.spec.planner.populations)
    assert {"block_solved", "block_solved_at_start", "seconds"} <= info.keys()


@pytest.mark.parametrize("env", ["pendulum", "reacher"])
@pytest.mark.integration
def test_environment_example_runs_to_a_report(compute, tmp_path, env):
    overrides = [
        *SMALL_MODEL,
        f"worlds.{env}={{episodes: 4, steps: 30, held_out: 0.5}}",
        "plan.baselines=[random]",
    ]
    compute(study := Study.open(EXAMPLES / f"{env}.yaml", overrides, tmp_path / "store"), PLANNING_STAGES)
    write_tables(StudyStatus(study), tmp_path / "data")
    assert env in build_report(tmp_path).read_text()


@pytest.mark.integration
def test_planner_example_trains_once_and_runs_every_planner(compute, tmp_path):
    overrides = [
        *SMALL_MODEL,
        "worlds.wall={episodes: 6, steps: 20}",
        "plan={tasks: 1, replans: 1, baselines: []}",
    ]
    compute(study := Study.open(EXAMPLES / "planners.yaml", overrides, tmp_path), PLANNING_STAGES)
    jobs = [job for job in study.jobs if job.stage.name == "plan"]
    assert len({job.inputs["model"].key for job in jobs}) == 1
    assert [read_info(study, job)["rollouts"] for job in jobs] == [1500, 242, 125, 244, 500, 172, 500]
