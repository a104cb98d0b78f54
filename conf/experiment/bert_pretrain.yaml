# @package _global_
defaults:
  - override /model: bert_tiny
  - override /mode: train

batch_size: 16
optimizer:
  lr: 5.3e-4
  eps: 1.0e-6
  warmup: 0.1
  max_grad_norm: 1.0
