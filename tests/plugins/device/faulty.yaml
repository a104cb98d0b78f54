_target_: tests.plugins.faulty.Faulty
fault: null
tensor: null
factor: 1.1
readable: all
