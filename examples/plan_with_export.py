"""Plan in Wall with an exported model, toward a goal that is only an image.

rayprh export demo wall-policy --model dinov2-s
python examples/plan_with_export.py wall-policy
"""

import sys

import gymnasium

import rayprh
import rayprh.envs

policy = rayprh.load_policy(sys.argv[1])
env = gymnasium.make("rayprh/Wall-v0")
goal, _ = env.reset(options={"state": [20.0, 45.0]})
observation, _ = env.reset(options={"state": [20.0, 30.0]})
print(policy.act(observation, goal["pixels"]).tolist())
