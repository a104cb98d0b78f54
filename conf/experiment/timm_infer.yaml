# @package _global_
defaults:
  - override /model: timm
  - override /mode: infer

model:
  name: resnet50.a1_in1k
