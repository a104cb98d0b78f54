# The keys that every option of a group shares, so that a sweep can set them across options.
# runner/config/schema.py gives their types, and docs/configuration.md their meaning.
defaults:
  - _self_
  - device: onnxruntime
  - data: samples # before the model, which may choose others
  - optimizer: sgd
  - model: resnet18
  - mode: infer
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

batch_size: 8
seed: 0
timeout: null
executable: null
cache_dir: ${oc.env:RUNNER_CACHE_DIR,${runner.default_cache:}}
cache_limit_gb: 10
profile: false
locate: false
tracking: true
fail_fast: false
retry_failed: false
rerun: false
known_failures: null
objective: null
tags: {}

reference:
  device: cpu

device:
  python: null
  activate: null
  env: {}
  index: null
  threads: null
  precision: null
  options: {}
  file: null
  stand_in: null
  allow_fallback: true
  compile_update: false
  exclusive: false
  warm: true

model:
  pretrained: false
  checkpoint: null
  checkpoint_key: null
  cache_dir: null
  fp8: false
  scale_metric: amax
  scale: 0
  quantize: null
  transform: null
  transform_args: {}
  _libraries_: [timm, torchvision] # unless an option names its own

data:
  workers: 0
  on_error: stop

optimizer:
  weight_decay: 0.0
  warmup: null
  schedule: null
  max_grad_norm: null

mode:
  exporter: ${runner.default_exporter:}
  target: infer
  export_weights: true
  save_executable: false
  reload: false
  compare_steps: null
  steps: null
  epochs: null
  repeat_batch: null
  eval_every: null
  eval_batch_size: null
  min_accuracy: null
  tolerance: null
  shapes:
    batch: null
    length: null
    size: null
  layers: true
  gradients: true
  surrogates: null
  require: null
  checkpoint_every: null
  resume: null
  global_batch_size: null
  device_iterations: 1
  replicas: 1
  parallel: null
  nodes: 1
  node_rank: 0
  rendezvous: null

hydra:
  job:
    name: runner
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
    subdir: ${runner.job_folder:}
  help:
    template: |
      Compile a PyTorch model for a device, check it against eager PyTorch, and record the verdict in MLflow.

        python -m runner [GROUP=OPTION ...] [KEY=VALUE ...]
        python -m runner device=mncore2 mode=train
        python -m runner -m model=timm 'model.name=resnet1*' mode=infer,train
        python -m runner ui [--port PORT] | devices | report SWEEP | diff OLD NEW | history DIR... | sync DIR

      Groups and their options:

      $APP_CONFIG_GROUPS
      Keys, with the values that this command line gives them:

      $CONFIG
      Exit codes: 0 passed, 1 a check failed, 2 invalid config or input, 3 device unavailable,
      4 error, crash or timeout, 5 SDK and cluster do not fit, 130 interrupted.
      --hydra-help lists Hydra's own flags.
