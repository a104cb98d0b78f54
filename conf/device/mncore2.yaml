defaults:
  - mncore2_emu
  - _self_

_target_: runner.devices.mncore.Board
exclusive: true # a board admits one program
stand_in: onnxruntime # only on a machine with no trace of MLSDK, and labelled as such
