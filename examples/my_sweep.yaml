# Your own environment and encoders, small enough to finish in about a minute:  rayprh run examples/my_sweep.yaml
extends: smoke
worlds:
  wall: false
  puck:
    simulator: my_world.py:Puck
    episodes: 30
    steps: 20
    held_out: 0.3
    history: 1
    frameskip: 2
encoders: [my_encoder.py:Pixels, my_encoder.py:Edges]
train: {later_epochs: []}
align: {dynamics: false, probes: false, flatten: false}
controls: {interchange: false}
stitch:
  pairs:
    - {front: my_encoder.py:Pixels, back: my_encoder.py:Edges}
  depths: [1]
  controls: []
