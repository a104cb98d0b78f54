# @package _global_
defaults:
  - override /data: synthetic

model:
  _target_: runner.models.linear.Linear
  input_shape: [784]
  num_classes: 10
