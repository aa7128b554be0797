# The paper's environments, encoders and 196 tokens, with a training recipe that fits one GPU.
extends: paper
worlds:
  pointmaze: {frame_stride: 5}
  # PushT's proprio has the velocity that a history would supply.
  pusht: {frame_stride: 5, history: 1, episodes: 10000}
  wall: {frame_stride: 5}
encoders: [dinov2-s, dinov2-b, dinov2-l, dinov2-g, siglip, mae, resnet18]
model:
  heads: 6
  mlp_dim: 1536
  dropout: 0
  standardise_features: true
  predict_change: true
  learn_skip_gain: true
  inner_width: 384
  fixed_proprio: true
  conditioning_mlp_dim: 384
train:
  later_epochs: []
  batch_size: 64
  optimizer: muon
  schedule: linear
  warmup_steps: 100
  max_gradient_norm: 1
  learning_rate: 2e-3
plan: {planner: fast}
stitch: {widths: [512], epochs: 3}
resources: {feature_disk_gb: 450}
