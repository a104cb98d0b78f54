# @package _global_
defaults:
  - bert_tiny
  - _self_

model:
  layers: 24
  hidden: 1024
  heads: 16
  hub_id: google-bert/bert-large-uncased
