# The built-in Reacher environment, with one encoder:  rayprh run examples/reacher.yaml
extends: demo
worlds:
  wall: false
  reacher: {episodes: 250, steps: 50, frame_stride: 5, horizon: 2, replans: 5}
encoders: [dinov2-s]
features: {patches: 4, grid: 2}
model: {depth: 2, learn_skip_gain: false}
train: {epochs: 10, learning_rate: 6e-3}
plan: {planner: fast, tasks: 50}
