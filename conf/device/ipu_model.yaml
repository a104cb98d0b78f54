_target_: runner.devices.ipu.Simulator
python: ${oc.env:RUNNER_IPU_PYTHON,null}
activate: ${oc.env:RUNNER_IPU_ACTIVATE,null}
warm: false
