_target_: runner.devices.mncore.Emulator
python: ${oc.env:RUNNER_MNCORE_PYTHON,null}
activate: ${oc.env:RUNNER_MNCORE_ACTIVATE,null}
warm: false
option_json: null # a file, or one of the SDK's presets: debug, O0 to O4
compile_keywords: null # further ones for Context.compile
num_compiler_threads: null

_types_:
  option_json: str
  compile_keywords: dict
  num_compiler_threads: int
