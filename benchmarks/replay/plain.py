"""Runs a program with its library alone, beside eager PyTorch and float64. Nothing here imports runner."""

import copy
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from benchmarks.replay.programs import (
    RANKS,
    RATE,
    Compiled,
    File,
    Kernel,
    Program,
    Quantized,
    Sample,
    Sharded,
    Update,
)

Tensors = dict[str, Tensor]
STEPS = 2  # as in dynamo's suite
UPDATES = 6  # where the optimizer is the suspect, since some faults start in the third step


def run(program: Program) -> dict[str, Tensors]:
    return {
        "eager": _reference(program, wide=False),
        "float64": _reference(program, wide=True),
        "actual": _actual(program),
    }


def _actual(program: Program) -> Tensors:
    match program:
        case Compiled(model, sample, others, training):
            model.compile()
            return _train(model, sample, _sgd(model).step) if training else _infer(model, [sample, *others])
        case Kernel(kernel, _, sample, others):
            return _differentiate(kernel, [sample, *others])
        case File():
            return {"output 0.0": torch.from_numpy(_run_file(program)).double()}
        case Quantized(model, sample, quantize):
            return _infer(quantize(model), [sample])
        case Update(model, sample, optimizer, _, compiled):
            step = optimizer(model).step
            return _train(model, sample, torch.compile(step) if compiled else step, UPDATES)
        case Sharded():
            return _on_ranks(program)


def _reference(program: Program, wide: bool) -> Tensors:
    samples = [program.sample, *getattr(program, "other_samples", ())]
    if wide:
        samples = [tuple(x.double() if _is_real(x) else x for x in sample) for sample in samples]
    if isinstance(program, Kernel):
        return _differentiate(program.reference, samples)
    model = copy.deepcopy(program.model)
    if isinstance(program, Quantized):
        model = program.simulate(model)
    if wide:
        model.double()
    match program:
        case Update():
            return _train(model, samples[0], program.right(model).step, UPDATES)
        case Sharded() | Compiled(training=True):
            return _train(model, samples[0], _sgd(model).step)
        case _:
            return _infer(model, samples)


def _infer(model: nn.Module, samples: Sequence[Sample]) -> Tensors:
    found: Tensors = {}
    for call, sample in enumerate(samples):
        with torch.no_grad():
            found |= _named(f"output {call}", model(*_copied(sample)))
    return found


def _differentiate(function: Callable[..., Any], samples: Sequence[Sample]) -> Tensors:
    found: Tensors = {}
    for call, sample in enumerate(samples):
        arguments = _copied(sample)
        leaves = [x for x in arguments if _is_real(x) and x.requires_grad]
        outputs = _as_tuple(function(*arguments))
        found |= _named(f"output {call}", outputs)
        if leaves:
            generator = torch.Generator().manual_seed(1_000_003)
            incoming = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
            found |= _named(f"gradient {call}", torch.autograd.grad(outputs, leaves, incoming))
    return found


def _train(model: nn.Module, sample: Sample, update: Callable[[], Any], steps: int = STEPS) -> Tensors:
    """The loss and the gradients of the last step, and the weights after it."""
    for _ in range(steps):
        model.zero_grad()
        loss = model(*_copied(sample))["loss"]
        loss.backward()
        update()
    found = {"loss": loss} | dict(model.named_parameters())
    found |= {f"gradient of {name}": x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x).detach().double() for name, x in found.items()}


def _run_file(program: File) -> Any:
    # Both libraries report their use to their makers, unless this comes before their imports.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    data = program.graph.SerializeToString()
    feed = {given.name: x.numpy() for given, x in zip(program.graph.graph.input, program.sample, strict=True)}
    if program.device == "openvino":
        import openvino  # type: ignore[import-untyped]

        core = openvino.Core()
        return core.compile_model(core.read_model(data), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed)[0]
    import onnxruntime

    return onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(None, feed)[0]


def _on_ranks(program: Sharded) -> Tensors:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (program, Path(folder)), RANKS, start_method="spawn")
        return torch.load(Path(folder, "tensors.pt"))


def _rank(rank: int, program: Sharded, folder: Path) -> None:
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    model = copy.deepcopy(program.model)  # the ranks were given the same memory
    program.plan(model, init_device_mesh("cpu", (RANKS,)))
    sample = tuple(x.chunk(RANKS)[rank] for x in program.sample) if program.divides_rows else program.sample
    found = _train(model, sample, _sgd(model).step)
    torch.distributed.all_reduce(found["loss"])
    found["loss"] /= RANKS
    if rank == 0:
        torch.save(found, folder / "tensors.pt")
    torch.distributed.destroy_process_group()


def _sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=RATE, foreach=False)


def _is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _copied(sample: Sample) -> Sample:
    return tuple(x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in sample)


def _as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _named(prefix: str, outputs: Tensor | tuple[Tensor, ...]) -> Tensors:
    return {f"{prefix}.{index}": x.detach().double().clone() for index, x in enumerate(_as_tuple(outputs))}
