_target_: runner.datasets.images.Images
path: ???
workers: 1
