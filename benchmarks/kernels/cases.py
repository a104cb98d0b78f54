"""Joins each kernel to its reference, its sample and its faults."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.kernels import attention, gates, losses, norms, references, rotary
from benchmarks.kernels.faults import FAULTS, Fault, applies
from benchmarks.kernels.samples import Sample, Samples

Function = Callable[..., Any]

FORMATS = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp16": torch.float16}


@dataclass(frozen=True)
class Kernel:
    name: str
    function: type[torch.autograd.Function]
    reference: Function
    sample: Callable[[Samples], Sample]


KERNELS = [
    Kernel("RMSNorm", norms.RMSNorm, references.rms_norm, Samples.rms_norm),
    Kernel("LayerNorm", norms.LayerNorm, references.layer_norm, Samples.layer_norm),
    Kernel("add + RMSNorm", norms.AddRMSNorm, references.add_rms_norm, Samples.add_rms_norm),
    Kernel("rotary", rotary.Rotary, references.rotary, Samples.rotary),
    Kernel("SwiGLU", gates.SwiGLU, references.swiglu, Samples.gate),
    Kernel("GeGLU", gates.GeGLU, references.geglu, Samples.gate),
    Kernel("attention", attention.Attention, references.attention, Samples.attention),
    Kernel("cross-entropy", losses.CrossEntropy, references.cross_entropy, Samples.cross_entropy),
    Kernel(
        "linear cross-entropy", losses.LinearCrossEntropy, references.linear_cross_entropy, Samples.linear_cross_entropy
    ),
    Kernel("KL divergence", losses.KLDivergence, references.kl_divergence, Samples.kl_divergence),
]


@dataclass(frozen=True)
class Case:
    kernel: Kernel
    arithmetic: str
    fault: str = ""
    seed: int = 0

    def __str__(self) -> str:
        return f"{self.arithmetic}, {self.kernel.name}, {self.fault or f'correct #{self.seed}'}"

    def candidate(self) -> Function:
        """A new one, so that no rule sees what a fault cached under another rule."""
        fault = Fault(self.fault)
        return lambda *arguments: self.kernel.function.apply(fault, *arguments)

    def samples(self, count: int) -> list[Sample]:
        """All have the same shapes, and every rule gets the same first one."""
        torch.manual_seed(self.seed)
        samples = Samples(self.seed, FORMATS[self.arithmetic])
        return [self.kernel.sample(samples) for _ in range(count)]


def cases(arithmetic: str, seeds: int) -> Iterator[Case]:
    for kernel in KERNELS:
        yield from (Case(kernel, arithmetic, seed=seed) for seed in range(seeds))
        for fault in FAULTS[kernel.name]:
            if applies(fault, FORMATS[arithmetic]):
                yield Case(kernel, arithmetic, fault)
