"""Gives a program to `runner.check`, with no setting but those that say what the program is."""

import tempfile
from pathlib import Path
from typing import Any

import onnx

import runner
from benchmarks.replay.programs import RANKS, RATE, Compiled, File, Kernel, Program, Quantized, Sharded, Update
from runner.api.checked import Checked
from runner.errors import InvalidInput


def run(program: Program) -> dict[str, Any]:
    """Only a failed check counts as "failed". An error, or a check that could not run, is "stopped"."""
    try:
        checked = _check(program)
    except InvalidInput as error:
        return {"verdict": "refused", "checks": [], "message": str(error)}
    failed = [name for name, check in checked.checks.items() if check.passed is False]
    verdict = "failed" if failed else "stopped"
    return {"verdict": "passed" if checked else verdict, "checks": failed, "message": checked.message or ""}


def _check(program: Program) -> Checked:
    sgd = runner.Optimizer("sgd", lr=RATE)
    match program:
        case Compiled(model, sample, others, training):
            optimizer = sgd if training else None
            return runner.check(model, sample, device="inductor", other_samples=others, optimizer=optimizer)
        case Kernel(kernel, reference, sample, others):
            return runner.check(kernel, sample, reference=reference, other_samples=others)
        case File(model, sample, graph, device):
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(graph, file := Path(folder, "net.onnx"))
                return runner.check(model, sample, device=device, file=file)
        case Quantized(model, sample, quantize):
            return runner.check(model, sample, device="inductor", quantize=quantize)
        case Update(model, sample, factory, _, compiled):
            return runner.check(model, sample, device="inductor", optimizer=factory, compile_update=compiled)
        case Sharded(model, sample, plan):
            return runner.check(model, sample, device="cpu", optimizer=sgd, replicas=RANKS, parallel=plan)
