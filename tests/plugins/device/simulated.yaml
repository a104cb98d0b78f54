_target_: tests.plugins.simulated.Simulated
