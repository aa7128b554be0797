import numpy as np
import pytest

from rayprh.envs import make_env


@pytest.fixture
def reacher():
    return make_env("reacher")


def test_terminal_velocity_equals_torque_over_damping(reacher):
    final_state = reacher.simulate(np.zeros(4), np.tile([0.5, 0], (1, 400, 1)))[0]
    assert final_state[2] == pytest.approx(0.5 * 0.3 / 0.04, rel=0.01)


def test_wrist_stops_at_its_limit(reacher):
    final_state = reacher.simulate(np.zeros(4), np.tile([0, 0.2], (1, 100, 1)))[0]
    assert final_state[1] == pytest.approx(np.radians(160), abs=0.1)  # MuJoCo's limits are soft.


@pytest.mark.parametrize(
    ("error", "is_solved"),
    [((0.19, -0.19), True), ((0.21, 0), False), ((0, 0.21), False), ((2 * np.pi, 0), True)],
)
def test_success_requires_both_wrapped_angles(reacher, error, is_solved):
    goal = np.array([1.0, -1.0, 0, 0])
    assert reacher.solved(goal + np.array([*error, 3, 3]), goal) is is_solved


def test_forearm_is_rendered_by_forward_kinematics(reacher):
    reacher.restore([0, np.pi / 2, 0, 0])
    rows, columns = np.nonzero(reacher.draw()[..., 2] > 200)
    expected = 111.5 + np.array([0.12, -0.06]) * 224 / 0.54
    np.testing.assert_allclose([columns.mean(), rows.mean()], expected, atol=0.5)
