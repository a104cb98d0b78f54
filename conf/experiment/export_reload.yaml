# @package _global_
defaults:
  - override /model: linear
  - override /mode: train

batch_size: 1
model:
  input_shape: [10]
mode:
  steps: 500
  reload: true
