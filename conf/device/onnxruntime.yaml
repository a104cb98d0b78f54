_target_: runner.devices.onnxruntime.OnnxRuntime
providers: [CPUExecutionProvider]
provider_libraries: null # plug-in providers: files, or Python packages
provider_options: null # by provider

_types_:
  providers: {type: list, nullable: false}
  provider_libraries: {type: list, loads_code: true}
  provider_options: {type: dict, loads_code: true} # some options name a library
