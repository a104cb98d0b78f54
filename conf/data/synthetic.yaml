_target_: runner.datasets.synthetic.Synthetic
