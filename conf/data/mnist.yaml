_target_: runner.datasets.mnist.Mnist
path: ${oc.env:MNIST_DATASET_LOCATION,null} # null downloads it
