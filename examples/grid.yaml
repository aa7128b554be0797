# Learning rate x depth x two seeds, which is eight trainings:  rayprh run examples/grid.yaml
extends: smoke
encoders: [dinov2-s]
seeds: [0, 1]
predictions: {samples: 0, decoder: false}
align: {dynamics: false, probes: false, flatten: false}
controls: {without_proprio_cost: false, diagnosis_tasks: 0}
grid:
  train.learning_rate: [3e-4, 1e-3]
  model.depth: [2, 3]
