"""The `plan` stage: one MPC episode per partition."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from rayprh.config import EncoderSpec, PlannerSpec, SimulatorSpec
from rayprh.config.base import OmitFromKey, Precision, Spec
from rayprh.config.builtin_envs import DEFAULT_GOAL_STEPS
from rayprh.config.planner import Baseline
from rayprh.plugins import Plugin
from rayprh.seeding import derive_seed
from rayprh.stages import stitch
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job, Stage

if TYPE_CHECKING:
    from rayprh.data.episodes import Dataset
    from rayprh.envs import Trajectory, World
    from rayprh.planning import EpisodeResult, ModelPolicy, Policy, Task

CLIP_TASK_COUNT = 2
_CLIP_HEIGHT = 128
_CLIP_FRAME_MILLISECONDS, _CLIP_LAST_FRAME_MILLISECONDS = 150, 1000


class ModelPolicySpec(Spec):
    """The settings of a `ModelPolicy`, apart from its weights and solver."""

    encoder: EncoderSpec
    partition: str | None  # The checkpoint, or None for a stitched model.
    alpha: float
    precision: Precision
    objective: Annotated[Plugin | None, OmitFromKey(when=None)] = None


class PlanJobSpec(Spec):
    """The settings of one policy's episodes. `planner` is None for a baseline that does not search."""

    agent: Baseline | ModelPolicySpec
    simulator: SimulatorSpec
    planner: PlannerSpec | None
    frameskip: int
    horizon: int
    replans: int
    seed: int
    solver: Annotated[Plugin | None, OmitFromKey(when=None)] = None
    goal_steps: Annotated[int, OmitFromKey(when=DEFAULT_GOAL_STEPS)] = DEFAULT_GOAL_STEPS
    execute_steps: Annotated[int | None, OmitFromKey(when=None)] = None
    warm_start: Annotated[bool, OmitFromKey(when=False)] = False


class HeldOutEpisodes(Sequence["Trajectory"]):
    """The held-out episodes of `dataset` that have states. Each is read on access."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._locations = [
            (shard, dataset.infos[shard]["first_episode"] + offset)
            for shard in dataset.list_shards("val")
            if dataset.infos[shard]["has_state"]
            for offset in range(len(dataset.infos[shard]["lengths"]))
        ]

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: Any) -> Any:
        from rayprh.envs import Trajectory

        shard, episode = self._locations[index]
        steps = self._dataset.read_steps(shard)
        return Trajectory(*(steps[name][steps["episode"] == episode] for name in ("state", "action")))


class TaskSampler:
    """The planning tasks of `world`, from the held-out episodes of `dataset` and from `seed`.

    Raises:
        InputError: `goal_steps` is not the default, and does not apply to `world`.
    """

    def __init__(self, world: World, dataset: Dataset, seed: int, goal_steps: int) -> None:
        world.set_goal_steps(goal_steps)
        self._env, self._held_out, self._seed = world, HeldOutEpisodes(dataset), seed

    def sample_task(self, index: int) -> Task:
        """Return task `index`, which does not depend on the policy or on the number of tasks."""
        from rayprh.envs import sample_unsolved_task
        from rayprh.planning import Task

        rng = np.random.default_rng(derive_seed(self._seed, "task", index))
        start, goal = sample_unsolved_task(self._env, rng, self._held_out)
        return Task(start, goal, derive_seed(self._seed, "search", index))


def build_model_policy(job: Job[PlanJobSpec], context: StageContext) -> ModelPolicy:
    """Load the model and the encoder of `job`, whose agent must be a `ModelPolicySpec`."""
    from rayprh.planning import ModelPolicy

    spec, agent = job.spec, job.spec.agent
    assert isinstance(agent, ModelPolicySpec)
    if agent.partition:
        model = context.load_model(job.inputs["model"], agent.partition)
    else:
        trials = [trial for trial in job.inputs.values() if trial.stage.name == stitch.STAGE.name]
        model = stitch.load_best_trial(trials, context)
    return ModelPolicy(
        model,
        context.load_encoder(agent.encoder, agent.precision),
        spec.frameskip,
        spec.planner,
        agent.alpha,
        spec.horizon,
        agent.precision,
        solver_plugin=spec.solver,
        objective_plugin=agent.objective,
    )


def _build_baseline_policy(spec: PlanJobSpec, world: World, dataset: Dataset) -> Policy:
    from rayprh.planning import NoOpPolicy, OraclePolicy, ProprioPolicy, RandomPolicy
    from rayprh.planning.policies import PlanSpace

    plan_space = PlanSpace(*dataset.compute_statistics("action"), spec.frameskip, spec.horizon)
    if spec.planner:
        return OraclePolicy(world, plan_space, plan_space.create_solver(spec.planner, spec.solver))
    policy_class = {"random": RandomPolicy, "no-op": NoOpPolicy, "proprio": ProprioPolicy}[str(spec.agent)]
    return policy_class(world, plan_space)


class EvaluationContext:
    """The simulator and the policy of a `plan` or `diagnose` job. An actor caches one across work items.

    Attributes:
        world: The simulator.
        task_sampler: The source of the job's tasks.
        policy: The model's policy, or a baseline.
    """

    def __init__(self, job: Job[PlanJobSpec], context: StageContext) -> None:
        from rayprh.envs import open_simulator

        spec, dataset = job.spec, context.load_dataset(job.inputs["data"])
        self.world = open_simulator(spec.simulator)
        self.task_sampler = TaskSampler(self.world, dataset, spec.seed, spec.goal_steps)
        self.policy: Policy = (
            build_model_policy(job, context)
            if isinstance(spec.agent, ModelPolicySpec)
            else _build_baseline_policy(spec, self.world, dataset)
        )


def _render_clip(world: World, task: Task, result: EpisodeResult, frameskip: int) -> bytes:
    """Return a WebP animation with the episode on the left and its goal on the right."""
    from PIL import Image

    world.restore(task.goal)
    goal = world.draw()
    world.restore(task.start)
    frames = [world.draw()]
    for step, action in enumerate(np.concatenate(result.plans), start=1):
        world.advance(action)
        if step % frameskip == 0:
            frames.append(world.draw())
    size = (2 * _CLIP_HEIGHT * goal.shape[1] // goal.shape[0], _CLIP_HEIGHT)
    first, *later_images = (Image.fromarray(np.hstack([frame, goal])).resize(size) for frame in frames)
    file, durations = (
        io.BytesIO(),
        [_CLIP_FRAME_MILLISECONDS] * len(later_images) + [_CLIP_LAST_FRAME_MILLISECONDS],
    )
    first.save(file, "WEBP", save_all=True, append_images=later_images, duration=durations, loop=0, method=0)
    return file.getvalue()


def compute_partitions(job: Job[PlanJobSpec], partitions: list[str], context: StageContext) -> None:
    """Run the episode of each partition, and store its actions and scores."""
    from rayprh.planning import run_episodes

    evaluation, spec = context.job_state or EvaluationContext(job, context), job.spec
    world, is_model = evaluation.world, isinstance(spec.agent, ModelPolicySpec)
    executed_action_count = spec.execute_steps and spec.execute_steps * spec.frameskip
    # On a CPU a larger batch is no faster, and batches of one make results independent of the work items.
    is_batched = is_model and context.device.type == "cuda"
    for batch in [partitions] if is_batched else [[partition] for partition in partitions]:
        tasks = [evaluation.task_sampler.sample_task(job.get_number(partition)) for partition in batch]
        episodes = run_episodes(
            world, evaluation.policy, tasks, spec.replans, executed_action_count, spec.warm_start
        )
        for index, result in episodes:
            task, partition = tasks[index], batch[index]
            np.save(actions := io.BytesIO(), np.stack(result.plans))
            files = {"actions.npy": actions.getvalue()}
            if is_model and job.get_number(partition) < CLIP_TASK_COUNT:
                files["clip.webp"] = _render_clip(world, task, result, spec.frameskip)
            info = world.compute_extra_scores(task.start, result.state, task.goal) | {
                "solved": result.solved if world.has_success else None,
                "distances": [float(distance) for distance in result.distances],
                "rollouts": result.rollout_count,
                "seconds": result.seconds,
            }
            context.get_artifact(job).write(partition, files, info)


STAGE = Stage(
    "plan",
    version=1,
    run=compute_partitions,
    runner="actor",
    load_state=EvaluationContext,
    partitions_per_item=2,
    gpu_partitions_per_item=10,
    startup_seconds=4.0,
)
