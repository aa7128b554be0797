"""Planning with a world model whose dynamics are known: position' = position + action."""

from pathlib import Path

import numpy as np
import pytest
import torch

from rayprh.config import ModelSpec, PlannerSpec
from rayprh.config.architecture import Architecture
from rayprh.config.planner import SOLVERS
from rayprh.errors import InputError
from rayprh.models import WorldModel
from rayprh.planning import LatentObjective, ModelPolicy
from rayprh.planning.objective import compute_chunk_sizes
from rayprh.plugins import resolve_plugin

EXAMPLE_FILE = Path(__file__).parents[2] / "examples" / "my_solver.py"
ACTION_STD = 2.0


class IntegratorModel(WorldModel):
    """The visual feature and the proprio embedding both increase by the action."""

    def __init__(self):
        model = ModelSpec(embed_dim=1)
        super().__init__(
            Architecture(tokens=1, visual_dim=1, proprio_dim=1, action_dim=1, history=1, model=model)
        )
        torch.nn.init.ones_(self.proprio_embedding.weight)
        self.normaliser.action_std.fill_(ACTION_STD)

    def predict(self, latent, actions):
        return latent + ACTION_STD * actions.unsqueeze(2)


def encode_brightness(pixels):
    return torch.from_numpy(pixels).float().mean(dim=(1, 2, 3)).view(-1, 1, 1)


def create_observation(brightness, proprio=0.0, size=4):
    return {"pixels": np.full((size, size, 3), brightness, np.uint8), "proprio": np.array([proprio])}


def create_policy(planner="cem", **options):
    return ModelPolicy(
        IntegratorModel(), encode_brightness, 1, PlannerSpec(name=planner), horizon=3, **options
    )


@pytest.mark.parametrize(
    "planner", [*SOLVERS, pytest.param(f"{EXAMPLE_FILE}:PredictiveSampling", id="example")]
)
def test_plan_reaches_goal_in_environment_units(planner):
    plan = create_policy(planner).act(create_observation(10), create_observation(17))
    assert plan.shape == (3, 1)
    assert plan.sum() == pytest.approx(7, abs=0.2)


def test_alpha_weights_the_proprio_term():
    plan = create_policy(alpha=3).act(create_observation(10, proprio=0), create_observation(14, proprio=8))
    assert plan.sum() == pytest.approx((4 + 3 * 8) / (1 + 3), abs=0.05)


@pytest.mark.parametrize("as_mapping", [False, True])
def test_image_goal_uses_only_the_visual_term(as_mapping):
    image = create_observation(14, size=6)["pixels"]
    plan = create_policy(alpha=3).act(create_observation(10), {"pixels": image} if as_mapping else image)
    assert plan.sum() == pytest.approx(4, abs=0.05)


def test_seed_determines_the_plan():
    policy, start, goal = create_policy(), create_observation(10), create_observation(14)
    first, repeated, other = (policy.act(start, goal, seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("planner", ["cem", "gradient"])
def test_running_cost_plugin_reaches_goal_in_first_step(planner):
    plugin = resolve_plugin(f"{EXAMPLE_FILE}:RunningCost", instantiate=False)
    plan = create_policy(planner, objective_plugin=plugin).act(create_observation(10), create_observation(12))
    np.testing.assert_allclose(plan[:, 0], [2, 0, 0], atol=0.3)


def test_objective_with_wrong_output_shape_raises():
    objective = LatentObjective(IntegratorModel(), 0, custom_objective=lambda start, goal, actions: actions)
    with pytest.raises(InputError, match=r"shape \(5,\), got \(5, 3, 1\)"):
        objective(torch.zeros(1, 1, 2), torch.zeros(1, 1, 2), torch.zeros(1, 5, 3, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": None}, "observation must be a mapping"),
        ({"observation": {"pixels": np.zeros((4, 4, 3), np.uint8)}}, 'must have the key "proprio"'),
        ({"observation": create_observation(0, np.nan)}, "must be finite"),
        ({"goal": {"proprio": [0]}}, 'goal must be a mapping with the key "pixels"'),
        ({"goal": create_observation(0) | {"proprio": [0, 0]}}, r"must have shape \(1,\)"),
        ({"goal": np.zeros((4, 4, 3))}, "must be uint8"),
        ({"goal": np.zeros((3, 4, 4), np.uint8)}, r"shape \(H, W, 3\)"),
        ({"goal": "goal.png"}, "must be uint8"),
        ({"seed": 0.5}, "seed must be"),
    ],
)
def test_invalid_act_argument_raises_input_error(arguments, message):
    valid_arguments = {"observation": create_observation(0), "goal": create_observation(1)}
    with pytest.raises(InputError, match=message):
        create_policy().act(**valid_arguments | arguments)


def test_chunk_sizes_cover_any_batch_with_little_padding():
    for row_count, max_size in np.random.default_rng(0).integers(1, 700, (50, 2)).tolist():
        sizes = compute_chunk_sizes(row_count, max_size)
        assert 0 <= sum(sizes) - row_count < 16
        assert all(size <= max_size and size.bit_count() == 1 for size in sizes)
