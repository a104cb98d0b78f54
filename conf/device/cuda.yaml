_target_: runner.devices.eager.Eager
backend: cuda
