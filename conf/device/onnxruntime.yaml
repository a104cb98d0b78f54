_target_: runner.devices.onnxruntime.OnnxRuntime
providers: [CPUExecutionProvider]

_types_:
  providers: {type: list, nullable: false}
