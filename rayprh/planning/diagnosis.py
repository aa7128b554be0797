"""The measurements of the paper's Appendix F: predicted against simulated costs of candidate plans."""

import numpy as np
import torch

from rayprh.envs import World
from rayprh.models.acceleration import get_chunk_size
from rayprh.planning.evaluation import Task
from rayprh.planning.policies import ModelPolicy, render_observations


@torch.no_grad()
def diagnose_task(
    world: World, policy: ModelPolicy, task: Task, candidate_count: int
) -> dict[str, np.ndarray]:
    """Return each quantity of the paper's Lemmas 1 and 2, as an array (candidate_count,).

    The candidates interpolate between the policy's plan and the solver's initial distribution: their
    noise has a standard deviation from 0 to 1.
    """
    model, objective, plan_space = policy.model, policy.objective, policy.plan_space
    generator = torch.Generator().manual_seed(task.seed)
    frames, proprio = render_observations(world, [task.start, task.goal])
    (start, goal), goal_proprio = policy.encode_frames(frames, proprio).split(1), proprio[1]
    plan = plan_space.normalize_actions(policy.plan(list(start), list(goal), [generator]).actions[0])
    noise_stds = torch.linspace(0, 1, candidate_count)[:, None, None]
    noise = torch.randn(candidate_count, *plan.shape, generator=generator)
    actions = plan * (1 - noise_stds**2).sqrt() + noise_stds * noise

    model_actions = actions.reshape(candidate_count, plan_space.horizon, -1).to(model.device)
    predicted = torch.cat(
        [model.rollout_latent(start, chunk) for chunk in model_actions.split(get_chunk_size(model))]
    )
    final_states = world.simulate(task.start, plan_space.denormalize_actions(actions))
    frames, proprio = render_observations(world, list(final_states))
    actual = policy.encode_frames(frames, proprio)

    # In root-mean-square units the dimension d cancels: 4 R e / d = 4 rms(R) rms(e).
    errors = [term.sqrt() for term in objective.compute_errors(predicted, actual)]
    radii = [
        term.max().sqrt() for term in objective.compute_errors(torch.cat([predicted, actual, goal]), goal * 0)
    ]
    goal_distances = [term.sqrt() for term in objective.compute_errors(actual, goal)]
    columns = {
        "predicted_cost": objective.compute_latent_cost(predicted, goal),
        "real_cost": objective.compute_latent_cost(actual, goal),
        "visual_error": errors[0],
        "proprio_error": errors[1],
        "bound": 4 * (radii[0] * errors[0] + objective.alpha * radii[1] * errors[1]),
        "visual_latent_distance": goal_distances[0],
        "proprio_latent_distance": goal_distances[1],
    }
    return {name: values.cpu().numpy() for name, values in columns.items()} | {
        "task_distance": np.array([world.distance(state, task.goal) for state in final_states]),
        "proprio_distance": np.linalg.norm(proprio - goal_proprio, axis=1),
    }
