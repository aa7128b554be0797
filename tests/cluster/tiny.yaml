# Uses every runner, with one training and an encoder that has no weights.
extends: smoke
encoders: [../../examples/my_encoder.py:Pixels]
train: {later_epochs: []}
plan: {baselines: [random]}
stitch:
  pairs:
    - {front: ../../examples/my_encoder.py:Pixels, back: ../../examples/my_encoder.py:Pixels}
  depths: [1]
  controls: []
align: {dynamics: false, probes: false, flatten: false}
controls: {second_seed: false, without_proprio_cost: false, interchange: false}
predictions: {decoder: false}
resources: {cpus: 2, threads: 1, planning_actors: 1}
