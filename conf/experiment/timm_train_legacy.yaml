# @package _global_
defaults:
  - timm_train
  - _self_

mode:
  exporter: legacy
