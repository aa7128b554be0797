# Three architectures on one encoder, each trained, planned with and aligned:
#   rayprh run examples/my_predictor.yaml
extends: smoke
worlds:
  wall: {episodes: 20, steps: 30, held_out: 0.4}
encoders: [my_encoder.py:Pixels]
models:
  adaln:
    encoder: my_encoder.py:Pixels
    model: {architecture: adaln}
  mixer:
    encoder: my_encoder.py:Pixels
    model:
      architecture: my_predictor.py:Mixer
      arguments: {hidden_dim: 32, huber_delta: 0.5}
align: {other_anchors: [adaln], dynamics: false, probes: false, flatten: false}
controls: {interchange: false, second_seed: false}
train: {later_epochs: []}
predictions: {samples: 64, decoder: true, decoder_steps: 30}
stitch:
  pairs:
    - {front: my_encoder.py:Pixels, back: mixer}
  depths: [1]
  widths: [16]
  controls: [no_back]
