# Wall, three encoders and one stitched pair, at a size that two cores can train.
worlds:
  wall: {episodes: 300, frame_stride: 5, held_out: 0.2}
encoders: [dinov2-s, siglip, resnet18]
features: {patches: 8, grid: 4}
model:
  heads: 3
  head_dim: 32
  mlp_dim: 192
  dropout: 0
  standardise_features: true
  predict_change: true
  learn_skip_gain: true
  inner_width: 96
  fixed_proprio: true
  conditioning_mlp_dim: 96
train:
  epochs: 4
  optimizer: muon
  learning_rate: 1.5e-2
  schedule: linear
  warmup_steps: 20
  max_gradient_norm: 1
plan:
  planner: screened
  tasks: 30
  baselines: [random, no-op, oracle, proprio]
predictions: {samples: 256, decoder: true}
align:
  anchor: dinov2-s
  other_anchors: [siglip]
  distinct_samples: true
  dynamics: true
  probes: true
  flatten: true
stitch:
  pairs:
    - {front: dinov2-s, back: siglip}
  depths: [1, 3]
  widths: [64, 256]
  epochs: 3
  controls: [self, untrained_back, no_back]
controls:
  diagnosis_tasks: 3
  diagnosis_candidates: 20
  shuffled_actions: true
  interchange: true
