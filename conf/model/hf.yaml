# @package _global_
defaults:
  - override /optimizer: adamw

model:
  _target_: runner.models.hf.Transformers
  name: ???
  pretrained: true
  task: null
  shrink: null
  sequence_length: null
  num_classes: null
  trust_remote_code: null
  recompute: null

  _types_:
    task: {choices: [causal_lm, masked_lm, seq2seq, speech, text_classification, image_classification]}
    shrink: bool
    sequence_length: {type: int, gt: 1, limit: 1048576}
    trust_remote_code: {type: bool, loads_code: true}
    recompute: bool
    lora: dict
    args: dict
  _libraries_: [transformers, tokenizers]
  _preload_: [transformers.models.llama.modeling_llama, transformers.models.auto.modeling_auto] # with all that models share
