defaults:
  - mncore2_emu
  - _self_

_target_: runner.devices.mncore.Pfvm
backend: cpu # or cuda
