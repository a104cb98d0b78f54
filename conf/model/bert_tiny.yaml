# @package _global_
defaults:
  - override /data: synthetic
  - override /optimizer: adamw

model:
  _target_: runner.models.bert_hub.Bert
  layers: 2
  hidden: 128
  heads: 2
  dropout: 0.1
  hub_id: google/bert_uncased_L-2_H-128_A-2
  sequence_length: 128
  mask_tokens: 20
  recompute: false
