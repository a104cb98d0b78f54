_target_: tests.plugins.planted.Planted
module: null
fault: null
