_target_: runner.devices.inductor.Inductor
backend: null # cpu or cuda; by default the GPU, if there is one
