# The paper's study, with its architecture and protocol unchanged. Needs a GPU cluster.
worlds:
  pointmaze: {}
  pusht: {replay: pusht-demonstrations}
  wall: {}
  rope: {data_policy: with_misses}
  granular: {data_policy: with_misses}
encoders: [dinov2-s, dinov2-b, dinov2-l, dinov2-g, siglip, mae, resnet18, resnet18-spatial]
more_seeds: {wall: [1, 2]}
train:
  later_epochs: [20, 30, 50]
  later_encoders: [dinov2-s, siglip, mae, resnet18]
plan:
  baselines: [random, no-op, oracle, proprio]
predictions: {samples: 256}
align:
  anchor: dinov2-s
  other_anchors: [siglip, mae]
  distinct_samples: true
  dynamics: true
  probes: true
  flatten: true
controls: {shuffled_actions: true, shuffled_worlds: [wall], interchange: true}
stitch:
  worlds: [pointmaze, wall]
  widths: [512, 2048]
  controls: [self, untrained_front, untrained_back, linear, no_back]
  pairs:
    - {front: dinov2-s, back: siglip, depths: [1, 2, 3]}
    - {front: dinov2-s, back: mae}
    - {front: siglip, back: dinov2-s}
    - {front: siglip, back: mae}
    - {front: mae, back: dinov2-s}
    - {front: mae, back: siglip}
resources:
  feature_disk_gb: 6500  # All features, about 6 TB, in a directory too.
