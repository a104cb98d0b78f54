# @package _global_
defaults:
  - override /data: mnist

model:
  _target_: runner.models.mnist.MnistLinear
  fp8: true
