_target_: tests.plugins.simulated.Simulated
arithmetic: fp32
