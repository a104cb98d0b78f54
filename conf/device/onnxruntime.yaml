_target_: runner.devices.onnxruntime.OnnxRuntime
providers: [CPUExecutionProvider]
