"""Two runtimes that compute a graph node by node, with no fusion or other optimization."""

import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from runner.devices.graph.executable import Session
from runner.errors import JobError

# The evaluator keeps every value of a step, and some of its operators are loops in Python.
MOST_ELEMENTS = 1 << 27
LONGEST_STEP_S = 15


def unoptimized(model: Path | bytes) -> Any:
    """A session of ONNX Runtime on the CPU."""
    import onnxruntime  # which the other compilers' jobs need only after a failure

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class Unoptimized(Session):
    NAME = "ONNX Runtime without optimizations"

    def __init__(self, path: Path) -> None:
        self._session = unoptimized(path)
        self._outputs = [each.name for each in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        feeds = {each.name: inputs[each.name] for each in self._session.get_inputs()}
        return dict(zip(self._outputs, self._session.run(None, feeds), strict=True))


class Evaluated(Session):
    """It is written in NumPy, so it shares no kernel with any device."""

    NAME = "ONNX's reference evaluator"

    def __init__(self, path: Path) -> None:
        from onnx.reference import ReferenceEvaluator  # a slow import

        graph = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False)).graph
        shapes = (value.type.tensor_type.shape for value in (*graph.value_info, *graph.output))
        if sum(math.prod(dim.dim_value for dim in shape.dim) for shape in shapes) > MOST_ELEMENTS:
            raise JobError("the graph is too large for it")
        self._evaluator = ReferenceEvaluator(onnx.load(path))

    def run(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        with np.errstate(all="ignore"), _time_limit(LONGEST_STEP_S):
            values = self._evaluator.run(None, dict(inputs))
        # Copies, since a value may be a view of an input.
        return {name: np.array(x) for name, x in zip(self._evaluator.output_names, values, strict=True)}


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """It looks at the clock in every function call. Unlike a signal, that works in any thread of a caller."""
    deadline, earlier = time.monotonic() + seconds, sys.gettrace()

    def look_at_clock(*_: object) -> None:
        if time.monotonic() > deadline:
            raise JobError(f"a step takes it more than {seconds} s")

    sys.settrace(look_at_clock)
    try:
        yield
    finally:
        sys.settrace(earlier)
