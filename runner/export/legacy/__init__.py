"""The older route: TorchScript writes the forward pass, and the backward pass is derived on the ONNX graph."""

import onnx

from runner.export.legacy.backpropagate import backpropagate
from runner.export.legacy.importer import Importer
from runner.export.legacy.torchscript import export_forward
from runner.export.program import Computed, Program
from runner.step import Step


def export(step: Step) -> onnx.ModelProto:
    program = Program(step)
    importer = Importer(program, export_forward(step))
    outputs, buffers = importer.run()
    parameters = {name: program.weights[name] for name in step.trainable()}
    gradients = backpropagate(outputs["loss"], parameters, importer.detached) if step.training else {}
    return program.finish(Computed(outputs, buffers, gradients))
