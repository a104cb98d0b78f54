_target_: runner.devices.cerebras.CpuBackend
python: ${oc.env:RUNNER_CEREBRAS_PYTHON,null}
activate: ${oc.env:RUNNER_CEREBRAS_ACTIVATE,null}
warm: false
