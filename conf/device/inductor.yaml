_target_: runner.devices.inductor.Inductor
backend: null # cpu or cuda; by default the GPU, if there is one
dynamic: null # torch.compile's; by default torch's own with further shapes, and otherwise false
mode: null # torch.compile's, such as max-autotune

_types_:
  dynamic: bool
  mode: str
