_target_: runner.devices.pytorch.Torch
type: cpu # any torch device type, such as cuda, xpu, mps, lazy or a PrivateUse1 name
compiler: null # a torch.compile backend, by its registered name or dotted path; null runs eagerly
imports: null # modules that register the type or the compiler
dynamic: null # torch.compile's; by default torch's own with further shapes, and otherwise false
mode: null # torch.compile's, such as max-autotune

_types_:
  type: {type: str, nullable: false}
  compiler: {type: str, loads_code: true}
  imports: {type: list, loads_code: true}
  dynamic: bool
  mode: str
