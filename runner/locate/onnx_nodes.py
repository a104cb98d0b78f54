"""A part's ONNX graph, cut into smaller graphs. ONNX Runtime without its optimizations gives their right values."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from runner.checks.judging import Comparison, Observed, Rules, Subject, compare, worst_first
from runner.checks.readings import with_plain_sgd
from runner.devices.base import Span
from runner.devices.graph import executable, plain
from runner.errors import ExportError, Phase
from runner.export.graph import Array, origin_of
from runner.export.program import BATCH, STATE
from runner.formats import FORMATS
from runner.locate import standalone
from runner.locate.examiner import Examiner, Finding, Question
from runner.locate.parts import Part
from runner.protocol.job import Symptom
from runner.reference.rounding import roundings
from runner.storage.files import scratch_folder

Arrays = dict[str, Array]
FINEST_BITS = 15  # as in the check `layers`, since one node's sums may be long


class OnnxNodes:
    def __init__(self, part: Part, phase: Phase | None, examiner: Examiner) -> None:
        device: Any = examiner.device
        step, self.spans = part.step, list[Span]()
        if examiner.symptom.kind == "check" and phase != "update":  # so that a wrong gradient shows in the weight
            step = with_plain_sgd(step, FORMATS[device.arithmetic])
        try:
            self._model = model = device.export(step.copy())
        except ExportError:  # whose message names the operator
            return
        state = {name: x.copy() for name, x in executable.initial_arrays(step, model).items()}
        inputs = executable.scalar_inputs(step, step.schedule.peak or 1e-2, 0, randomness=False)
        inputs |= {BATCH + key: x.numpy() for key, x in step.sample.items()} | {STATE + k: x for k, x in state.items()}
        frozen = (STATE + name for name in executable.frozen_names(device, step, model))
        self._constants = {each.name: each for each in model.graph.initializer}
        self._constants |= {name: onnx.numpy_helper.from_array(inputs[name], name) for name in frozen}
        self._nodes = [node for node in model.graph.node if node.op_type != "Identity"]
        self._values = inputs | evaluate(model, inputs, [name for node in self._nodes for name in node.output])
        self.spans = [Span(node.op_type, origin_of(node)) for node in self._nodes]

    def case(self, kept: Sequence[int]) -> "OnnxCase | None":
        if not (nodes := [self._nodes[number] for number in kept]):
            return None
        made = dict.fromkeys(name for node in nodes for name in node.output)
        read = dict.fromkeys(name for node in nodes for name in node.input if name)
        names = {node.name for node in nodes}
        needed = {name for node in self._model.graph.node if node.name not in names for name in node.input}
        inputs = {name: self._values[name] for name in read if name not in made and name not in self._constants}
        expected = {name: self._values[name] for name in made if name in needed}
        constants = [self._constants[name] for name in read if name in self._constants]
        graph = onnx.helper.make_graph(nodes, "step", _declared(inputs), _declared(expected), constants)
        for node in graph.node:
            del node.metadata_props[:]  # which has paths of this machine
        model = onnx.helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        return OnnxCase(model, inputs, expected)


@dataclass
class OnnxCase:
    model: onnx.ModelProto
    inputs: Arrays
    expected: Arrays
    finding: Finding | None = None

    def examine(self, examiner: Examiner) -> Finding:
        self.finding = examiner.attempt(try_graph, self)
        return self.finding

    def write(self, folder: Path, device: Any, options: dict[str, Any], symptom: Symptom) -> None:
        onnx.save(self.model, folder / "model.onnx")
        limits = self.finding.limits if self.finding else {}
        np.savez(folder / "inputs.npz", **self.inputs)  # type: ignore[arg-type]
        np.savez(folder / "expected.npz", **{name: self.expected[name] for name in limits or self.expected})  # type: ignore[arg-type]
        floors = Rules(FORMATS[device.arithmetic]).floors("layer")
        limit = next(iter(limits.values()), (floors.l2, floors.element))
        if script := device.script(options):
            standalone.write_script(folder, script, standalone.GRAPH_MAIN, limit)


def try_graph(device: Any, question: Question, case: OnnxCase) -> Finding:
    with scratch_folder(question.job_folder) as folder:
        onnx.save(case.model, path := folder / executable.PROGRAM)
        session = device.session(path)
        if question.symptom.kind == "error" or device.settings.compile_only:
            return Finding(False)
        inputs = {name: np.array(x, order="C") for name, x in case.inputs.items()}  # a session may write to them
        results = session.run({k: session.to_device(x) if k.startswith(STATE) else x for k, x in inputs.items()})
        actual = {name: session.to_host(results[name]) for name in case.expected}
    if question.symptom.is_fatal:
        return Finding(False)
    rules = Rules(FORMATS[device.arithmetic], question.tolerance)
    # In 16 bits, rounding may flip a comparison or a choice.
    expected = {name: x for name, x in case.expected.items() if x.dtype.kind == "f" or not rules.format.is_narrow}
    comparisons = compare(_observe(actual), _observe(expected), _reruns(case, rules), rules)
    if not (failures := worst_first([each for each in comparisons if not each.passed])):
        return Finding(False)
    worst = failures[0]
    return Finding(True, worst.complaint(), limits={worst.subject.name: _limits(worst)})


def _limits(failure: Comparison) -> tuple[float, float]:
    """The script measures no scale, so after a wrong one its L2 limit lies halfway to the error."""
    by_scale = failure.severities.l2 <= 1 and failure.severities.element <= 1
    l2 = (failure.limits.scale + failure.errors.l2) / 2 if by_scale else failure.limits.l2
    return l2 if math.isfinite(l2) else 0.0, failure.limits.element


def _reruns(case: OnnxCase, rules: Rules) -> Iterator[Observed]:
    """The reference on inputs that are rounded to the device's format."""
    for rounding in roundings(dataclasses.replace(rules.format, bits=min(rules.format.bits, FINEST_BITS))):
        rounded = {name: rounding.round(torch.tensor(x)).numpy() for name, x in case.inputs.items() if x.dtype == "f4"}
        yield _observe(evaluate(case.model, case.inputs | rounded, list(case.expected)))


def evaluate(model: onnx.ModelProto, inputs: Arrays, names: Sequence[str]) -> Arrays:
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    del opened.graph.output[:]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = plain.unoptimized(opened.SerializeToString())
    values = session.run(names, {each.name: inputs[each.name] for each in session.get_inputs()})
    return dict(zip(names, values, strict=True))


def _observe(arrays: Arrays) -> Observed:
    tensors = {name: torch.tensor(x.astype(np.int64) if x.dtype.kind == "u" else x) for name, x in arrays.items()}
    return {Subject("layer", name): x.detach for name, x in tensors.items()}


def _declared(arrays: Arrays) -> list[onnx.ValueInfoProto]:
    as_onnx = onnx.helper.np_dtype_to_tensor_dtype
    return [onnx.helper.make_tensor_value_info(name, as_onnx(x.dtype), x.shape) for name, x in arrays.items()]
