# @package _global_
defaults:
  - override /model: linear
  - override /mode: check

# What mode=check compiles whatever these say. They are here so that the run's params tell the truth.
batch_size: 1
model:
  input_shape: [10]
  num_classes: 2
optimizer:
  lr: 0.001
  momentum: 0.0
