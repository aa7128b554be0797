# A Gymnasium environment, by its ID. Rendering requires pygame:
#   pip install pygame-ce
#   rayprh run examples/pendulum.yaml
extends: demo
worlds:
  wall: false
  pendulum: {simulator: Pendulum-v1, episodes: 100, steps: 40, frameskip: 2, frame_stride: 2, goal_steps: 10}
encoders: [resnet18-spatial]
features: {patches: 4, grid: 4}
model: {depth: 2}
plan: {replans: 3}
