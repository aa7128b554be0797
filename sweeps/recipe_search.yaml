# Compares training recipes by validation loss, and on tasks that no preset reports:
#   rayprh run sweeps/recipe_search.yaml
extends: laptop
worlds: [wall, pointmaze, pusht]
encoders: [dinov2-s]
seeds: [0]
plan: {seed: 7, baselines: [random]}
predictions: {samples: 0}
align: {dynamics: false, probes: false, flatten: false}
controls: {second_seed: false, shuffled_actions: false, diagnosis_tasks: 0}
grid:
  model.learn_skip_gain: [false, true]
  train.learning_rate: [6e-3, 1.5e-2, 3e-2]
