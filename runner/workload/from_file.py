"""`device.file`: the device runs that graph. A quantized one is its own specification, and the model is its float."""

import dataclasses
from pathlib import Path

from runner.onnx_file.binding import bind
from runner.onnx_file.plain import Plainly, is_quantized
from runner.onnx_file.reading import read
from runner.step import Step
from runner.workload.base import Workload
from runner.workload.first_call import first_call


def with_file(work: Workload, path: str) -> Workload:
    graph = bind(read(Path(path)), work.step.sample, work.reference.traits.outputs)
    if not is_quantized(graph):
        return dataclasses.replace(work, step=dataclasses.replace(work.step, graph=graph))
    step = Step(Plainly(graph), work.step.sample, seed=work.step.seed, graph=graph)
    first_call(step, work.place)
    return dataclasses.replace(work, step=step, unquantized=work.step)
