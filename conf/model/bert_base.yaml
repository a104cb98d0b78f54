# @package _global_
defaults:
  - bert_tiny
  - _self_

model:
  layers: 12
  hidden: 768
  heads: 12
  hub_id: google-bert/bert-base-uncased
