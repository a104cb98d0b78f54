_target_: tests.plugins.lapsing.Lapsing
fault: null
tensor: null
late: 5
