_target_: runner.datasets.samples.Samples
