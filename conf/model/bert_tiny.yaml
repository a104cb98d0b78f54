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

  _types_:
    layers: {type: int, gt: 0, limit: 4096}
    hidden: {type: int, gt: 0, limit: 1048576}
    heads: {type: int, gt: 0}
    dropout: {type: float, ge: 0, lt: 1}
    sequence_length: {type: int, gt: 0, limit: 1048576}
    mask_tokens: {type: int, gt: 0}
    recompute: bool
