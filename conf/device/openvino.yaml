_target_: runner.devices.openvino.OpenVino
target: null # OpenVINO's name of a device, such as GPU or NPU; by default CPU

_types_:
  target: str
