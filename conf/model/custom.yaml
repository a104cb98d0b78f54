# @package _global_
defaults:
  - override /data: synthetic

model:
  _target_: runner.models.custom.Custom
  factory: ???
  input_shape: [3, 224, 224]
  num_classes: null

  _types_:
    args: dict
