# @package _global_
defaults:
  - override /model: mnist_fp8
  - override /mode: train

batch_size: 32
mode:
  epochs: 2
  min_accuracy: 0.9
optimizer:
  lr: 0.005
  momentum: 0.0
