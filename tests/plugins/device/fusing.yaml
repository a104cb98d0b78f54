_target_: tests.plugins.fusing.Fusing
arithmetic: fp32
