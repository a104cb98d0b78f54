"""The default exporter: torch's autograd traces the backward pass, and a table of rules lowers the result."""

import onnx

from runner.export.fx2onnx.lower import lower
from runner.export.fx2onnx.trace import trace
from runner.export.program import Computed, Program
from runner.step import Step


def export(step: Step) -> onnx.ModelProto:
    program = Program(step)
    traced = trace(step)
    results = iter(lower(traced.module, program, [*program.weights.values(), *program.batch.values()]))
    outputs, buffers, gradients = (
        {name: next(results) for name in names} for names in (traced.outputs, traced.buffers, traced.gradients)
    )
    changed = {name: value for name, value in buffers.items() if value is not program.weights[name]}
    return program.finish(Computed(outputs, changed, gradients))
