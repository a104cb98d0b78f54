"""Faults that others have reported, by area. Each model is ours, written after its report."""

from benchmarks.replay.cases import compilers, kernels, optimizers, quantization, runtimes, shapes, sharding

AREAS = {
    "Compilers": [*compilers.CASES, *runtimes.CASES],
    "Kernels": kernels.CASES,
    "Quantization": quantization.CASES,
    "Shapes": shapes.CASES,
    "Optimizers": optimizers.CASES,
    "Sharding": sharding.CASES,
}
CASES = {case.name: case for cases in AREAS.values() for case in cases}
