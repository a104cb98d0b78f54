"""What people do without this project, and both sides of what must be measured in a process of its own.

`python -m benchmarks.baselines NAME` prints that function's figure.
"""

import io
import os
import resource
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor, nn

from benchmarks.measuring import seconds

BATCH, RATE, MOMENTUM = 8, 0.01, 0.9


def workload(name: str) -> tuple[nn.Module, dict[str, Tensor]]:
    torch.manual_seed(0)
    return timm.create_model(name), {"input": torch.randn(BATCH, 3, 224, 224), "label": torch.arange(BATCH)}


def eager_inference(model: nn.Module, x: Tensor) -> Callable[[], object]:
    return torch.inference_mode()(lambda: model.eval()(x))


def hand_exported(model: nn.Module, x: Tensor) -> Callable[[], object]:
    import onnxruntime

    torch.onnx.export(model.eval(), (x,), graph := io.BytesIO(), input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow down the next side
    session = onnxruntime.InferenceSession(graph.getvalue(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x.numpy()})


def eager_training(model: nn.Module, batch: dict[str, Tensor], *, inductor: bool = False) -> Callable[[], object]:
    optimizer = torch.optim.SGD(model.train().parameters(), RATE, MOMENTUM)
    forward = torch.compile(model) if inductor else model

    def step() -> float:
        loss = nn.functional.cross_entropy(forward(batch["input"]), batch["label"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def ours(model: nn.Module, batch: dict[str, Tensor], *, training: bool, device: str = "onnxruntime") -> Any:
    import runner
    from runner.tasks.classification import Classifier

    optimizer = runner.Optimizer("sgd", RATE, MOMENTUM) if training else None
    return runner.compile(Classifier(model), batch, device=device, optimizer=optimizer)


def compile_with_inductor() -> float:
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        return seconds(eager_training(*workload("resnet18"), inductor=True))


def compile_with_stock_export() -> float:
    """`make_fx` over the whole step, torch's own exporter, and a session. It lacks a convolution's gradient."""
    import onnxruntime
    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental.proxy_tensor import make_fx

    model, batch = workload("resnet18")
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())

    def step(weights: list[Tensor], kept: list[Tensor], velocities: list[Tensor], x: Tensor, label: Tensor) -> Any:
        weights, kept = [weight.detach().requires_grad_() for weight in weights], [each.clone() for each in kept]
        logits = torch.func.functional_call(model, dict(zip([*parameters, *buffers], weights + kept, strict=True)), x)
        gradients = torch.autograd.grad(loss := nn.functional.cross_entropy(logits, label), weights)
        velocities = [MOMENTUM * v + g for v, g in zip(velocities, gradients, strict=True)]
        return loss, [w - RATE * v for w, v in zip(weights, velocities, strict=True)], kept, velocities

    def export() -> None:
        weights = [parameter.detach() for parameter in parameters.values()]
        inputs = (weights, list(buffers.values()), [*map(torch.zeros_like, weights)], *batch.values())
        table = {**core_aten_decompositions(), torch.ops.aten.convolution_backward.default: _convolution_backward}
        program = torch.onnx.export(make_fx(step, table, tracing_mode="fake")(*inputs), inputs, verbose=False)
        assert program
        onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])

    return seconds(export)


def _convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, *__: Any) -> Any:
    """For square kernels without groups, dilation or bias."""
    size = weight.shape[-1]
    left_over = (x.shape[-1] + 2 * padding[0] - size) % stride[0]
    dx = nn.functional.conv_transpose2d(dy, weight, None, stride, padding, left_over)
    dw = nn.functional.conv2d(x.transpose(0, 1), dy.transpose(0, 1), None, 1, padding, stride)
    return dx, dw.transpose(0, 1)[..., :size, :size], None


def memory_of_eager() -> float:
    return _peak_mb(eager_training(*workload("resnet50")))


def memory_of_ours() -> float:
    model, batch = workload("resnet50")
    compiled = ours(model, batch, training=True)
    return _peak_mb(lambda: compiled(batch))


def _peak_mb(step: Callable[[], object]) -> float:
    for _ in range(3):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
