# Five environments, five encoders, three seeds and the paper's eight stitches, at the demo's size.
extends: demo
worlds:
  wall: {}
  # The proprio of PointMaze and PushT has the velocity that a history would supply.
  pointmaze: {episodes: 100, steps: 100, frame_stride: 5, held_out: 0.2, history: 1}
  pusht: {episodes: 120, steps: 125, frame_stride: 5, held_out: 0.15, history: 1, tasks: 50, data_policy: goal_directed}
  # A small model's rope predictions are accurate for one push only, so it replans after each.
  rope: {episodes: 300, steps: 10, held_out: 0.12, horizon: 1, replans: 10, data_policy: with_misses}
  granular: {episodes: 200, steps: 10, held_out: 0.15, data_policy: with_misses}
encoders: [dinov2-s, siglip, mae, resnet18, resnet18-spatial]
seeds: [0, 1, 2]
plan: {replans: 5}
predictions: {decoder: false}
align:
  other_anchors: [siglip, mae]
stitch:
  worlds: [pointmaze, wall]
  depths: [3]
  widths: [256]
  epochs: 2
  seeds: 3
  pairs:
    - {front: dinov2-s, back: siglip, depths: [1, 2, 3]}
    - {front: dinov2-s, back: mae}
    - {front: siglip, back: dinov2-s}
    - {front: siglip, back: mae}
    - {front: mae, back: dinov2-s}
    - {front: mae, back: siglip}
controls: {without_proprio_cost: false, diagnosis_tasks: 2, shuffled_worlds: [wall]}
