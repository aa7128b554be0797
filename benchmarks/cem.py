"""Identical CEM work on the paper-size model, in rayprh and in stable-worldmodel."""

import copy
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import DEVICE, ON_GPU, Row, create_matmul_workloads, require_valid, time_interleaved
from benchmarks.stable_worldmodel_baseline import BaselinePlanner
from rayprh.config import PlannerSpec
from rayprh.kernels import cache_prepacked_weights
from rayprh.models import Architecture, WorldModel
from rayprh.models.acceleration import accelerate, get_active_kernels
from rayprh.planning import LatentObjective, cem
from tests.reference.predictor import create_random_weights

EPISODE_COUNT = 8 if ON_GPU else 1
PROPRIO_DIM, ACTION_DIM = 4, 10


class Workload(NamedTuple):
    """The model shape and the search of one comparison."""

    history: int
    tokens: int = 196
    visual_dim: int = 384
    horizon: int = 5
    planner: PlannerSpec = PlannerSpec(iterations=5) if ON_GPU else PlannerSpec(candidates=10, iterations=1)

    def __str__(self) -> str:
        sizes = f"{self.tokens} x {self.visual_dim}, history {self.history}, horizon {self.horizon}"
        return f"{sizes}, {self.planner}"


def count_rollout_flops(architecture: Architecture, horizon: int) -> float:
    """Count only the matmuls that a rollout requires, so that skipped work is excluded from FLOP/s."""
    spec, tokens, total = architecture.model, architecture.tokens, 0
    hidden_dim, attention_dim = architecture.hidden_dim, architecture.attention_dim
    for step in range(horizon):
        visible_frames = [step + 1] if step < architecture.history else range(1, architecture.history + 1)
        for layer in range(spec.depth):
            total += len(visible_frames) * 2 * attention_dim * hidden_dim
            for frame_count in visible_frames[-1:] if layer == spec.depth - 1 else visible_frames:
                total += (
                    2 * hidden_dim * (attention_dim + spec.mlp_dim) + 2 * attention_dim * frame_count * tokens
                )
    return 2.0 * tokens * total


def compute_elite_overlap(costs: Tensor, reference_costs: Tensor, elite_count: int) -> float:
    """Return the fraction of the `elite_count` lowest `costs` (E, N) that are elites of the reference too."""
    actual, expected = (c.topk(elite_count, largest=False).indices for c in (costs, reference_costs))
    return (actual[..., None] == expected[..., None, :]).any(-1).float().mean().item()


@cache_prepacked_weights()
def plan_episodes(objective: LatentObjective, starts: Tensor, goals: Tensor, workload: Workload) -> Tensor:
    """Run CEM for all episodes as one batch."""
    generators = [torch.Generator() for _ in starts]
    compute_costs = functools.partial(objective, starts, goals)
    return cem(compute_costs, (workload.horizon, ACTION_DIM), workload.planner, generators, DEVICE)


@torch.no_grad()
def compare_planners(workload: Workload) -> Row:
    """Time both implementations, after checking that they compute the same costs."""
    history, tokens, visual_dim, horizon, planner = workload
    model = WorldModel.from_dino_wm(create_random_weights(tokens, visual_dim, history), history).to(DEVICE)
    torch.manual_seed(0)
    shapes = (EPISODE_COUNT, tokens, visual_dim), (EPISODE_COUNT, PROPRIO_DIM)
    starts, goals = (tuple(torch.randn(shape, device=DEVICE) for shape in shapes) for _ in range(2))
    latents = model.latent(*starts), model.latent(*goals)
    candidate_count = planner.candidates if ON_GPU else planner.elites
    actions = torch.randn(EPISODE_COUNT, candidate_count, horizon, ACTION_DIM, device=DEVICE)
    float32_costs, peer = LatentObjective(model, 1.0, "float32")(*latents, actions), BaselinePlanner(model, 1)
    require_valid(
        torch.allclose(float32_costs, peer.costs(starts, goals, actions), atol=1e-4), "the costs differ"
    )

    objective = LatentObjective(accelerate(copy.deepcopy(model)), 1.0)
    runs = {
        "rayprh": functools.partial(plan_episodes, objective, *latents, workload),
        "peer": functools.partial(peer.plan, starts, goals, planner, horizon, 1),
    }
    tuned_runs = {}
    if ON_GPU:
        tuned_plan = functools.partial(
            BaselinePlanner(model, 1, tuned=True).plan, starts, goals, planner, horizon
        )
        tuned_runs = {
            f"tuned peer, {size}": functools.partial(tuned_plan, size) for size in (1, EPISODE_COUNT)
        }
        time_interleaved({"rayprh": runs["rayprh"]} | tuned_runs, rounds=1)  # Compilation is not timed.
    matmul_flops, matmuls = create_matmul_workloads()
    seconds = time_interleaved(runs | tuned_runs | matmuls, rounds=3 if ON_GPU else 5)
    matmul_rate = matmul_flops / min(seconds[name] for name in matmuls)
    flops = EPISODE_COUNT * sum(planner.populations) * count_rollout_flops(model.architecture, horizon)
    row = {
        "case": f"{workload}, {get_active_kernels()} kernels",
        "seconds": seconds["rayprh"],
        "ratio_to_peer": seconds["peer"] / seconds["rayprh"],
        "fraction_of_matmul_rate": flops / seconds["rayprh"] / matmul_rate,
        "matmul_tflops": matmul_rate / 1e12,
    }
    if ON_GPU:
        row["ratio_to_tuned_peer"] = min(seconds[name] for name in tuned_runs) / seconds["rayprh"]
        costs = objective(*latents, actions)
        row["elite_overlap_with_float32"] = compute_elite_overlap(costs, float32_costs, planner.elites)
    return row


def run() -> Iterator[Row]:
    """Compare at the paper's two history lengths."""
    return (compare_planners(Workload(history)) for history in (3, 1))
