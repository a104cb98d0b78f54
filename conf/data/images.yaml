_target_: runner.datasets.images.Images
path: ???
workers: 1
labels: null
augment: null

_types_:
  labels: path
  augment: bool
