"""The rules of two other projects, in our own code. Each returns whether the case passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.kernels.cases import Case, Function
from benchmarks.kernels.samples import Sample


def kernel_bench(case: Case) -> bool:
    """Outputs alone must be close to those of the reference in the same type, on five random inputs.

    From ScalingIntelligence/KernelBench: src/kernelbench/eval.py, and scripts/eval_from_generations.py for the five.
    It casts labels to the floating type too, which we leave out.
    """
    tolerance = 1e-4 if case.arithmetic == "fp32" else 1e-2
    candidate = case.candidate()
    for sample in case.samples(5):
        with torch.no_grad():
            expected = _as_tuple(case.kernel.reference(*sample))
            actual = _as_tuple(candidate(*sample))
        for theirs, ours in zip(expected, actual, strict=True):
            if not torch.allclose(theirs, ours, rtol=tolerance, atol=tolerance):
                return False
    return True


def flash_attention(case: Case) -> bool:
    """The largest error may be twice that of plain PyTorch for an output, and three times for a gradient.

    From Dao-AILab/flash-attention: tests/test_flash_attn.py. There, plain PyTorch never upcasts, and the upcast
    reference is rounded back. It tests only 16 bits, against float32. We extend it to float32, against float64.
    """
    (sample,) = case.samples(1)
    wide = torch.float64 if case.arithmetic == "fp32" else torch.float32
    upcast = tuple(x.to(wide) if x.is_floating_point() else x for x in sample)
    actual = outputs_and_gradients(case.candidate(), sample)
    with WithoutCasts():
        plain = outputs_and_gradients(case.kernel.reference, sample)
        exact = outputs_and_gradients(case.kernel.reference, upcast)
    for factor, *sides in zip((2, 3), actual, plain, exact, strict=True):
        for ours, theirs, truth in zip(*sides, strict=True):
            rounded = truth.to(ours.dtype)
            if not _largest_error(ours, rounded) <= factor * _largest_error(theirs, rounded):  # NaN fails too
                return False
    return True


RULES = {"KernelBench": kernel_bench, "flash-attention": flash_attention}


class WithoutCasts(TorchFunctionMode):
    """Makes `.float()` keep a floating type, so that a reference computes in the type of its arguments."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float and args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))


def outputs_and_gradients(function: Function, sample: Sample) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in sample]
    outputs = _as_tuple(function(*copies))
    generator = torch.Generator().manual_seed(1_000_003)  # not a sample's seed, which would repeat its values
    # Every type holds these values exactly, so all sides get the same incoming gradients.
    incoming = [torch.randn(y.shape, generator=generator).half().bfloat16().to(y.dtype) for y in outputs]
    return outputs, torch.autograd.grad(outputs, [x for x in copies if x.requires_grad], incoming)


def _as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _largest_error(x: Tensor, truth: Tensor) -> float:
    return (x.double() - truth.double()).abs().max().item()
