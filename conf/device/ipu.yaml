defaults:
  - ipu_model
  - _self_

_target_: runner.devices.ipu.Hardware
exclusive: true # an IPU admits one program
ipu_version: null # the target of mode=compile: 1, 2 or 21; by default this machine's, or else 2

_types_:
  ipu_version: {choices: [1, 2, 21]}
