# Every stage, at a size too small for meaningful results.
extends: demo
worlds:
  wall: {episodes: 20, steps: 30, held_out: 0.4}
features: {patches: 4, grid: 2}
model:
  depth: 3
  heads: 2
  head_dim: 16
  mlp_dim: 32
  inner_width: 32
  conditioning_mlp_dim: null
  learn_skip_gain: false
train:  # At a constant learning rate, so that a longer run continues a shorter one.
  epochs: 2
  later_epochs: [3]
  later_encoders: [siglip]
  optimizer: adamw
  learning_rate: 1e-3
  schedule: constant
  warmup_steps: 0
  max_gradient_norm: null
plan:
  planner: {name: fast, candidates: 12, iterations: 2, elites: 3}
  tasks: 4
  replans: 2
predictions: {samples: 16, decoder_steps: 10}
align: {k: 5, other_k: [2, 10], null_draws: 50, distinct_samples: false}
stitch:
  pairs:
    - {front: dinov2-s, back: siglip}
    - {front: siglip, back: dinov2-s, depths: [2]}
  depths: [1, 2]
  widths: [8, 16]
  epochs: 1
  controls: [self, untrained_front, untrained_back, linear, no_back]
controls: {diagnosis_tasks: 1, diagnosis_candidates: 8, shuffled_actions: false}
