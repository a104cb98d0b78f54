"""PyTorch's own samples of each differentiable operator, forward and backward on `onnxruntime`, against eager PyTorch.

It exits with 1 if a result is wrong, if a refusal comes later than at export, or if too few operators are right.
"""

import argparse
import collections
import contextlib
import copy
import functools
import importlib
import itertools
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import runner
from runner.errors import ExportError, describe

SAMPLES = 4
FEWEST_RIGHT = 370
RATE = 1024.0  # the update shows the gradient, and a large rate keeps its digits
Outcome = Literal["right", "refused", "wrong", "refused late", "not comparable"]


class Call(nn.Module):
    """One sample. Its tensors that need a gradient are parameters, and the others the batch."""

    def __init__(self, operator: Any, sample: Any) -> None:
        super().__init__()
        leaves, self.layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        tensors = {f"x{n}": x for n, x in enumerate(leaves) if isinstance(x, Tensor)}
        self.operator, self.leaves = operator, [None if isinstance(x, Tensor) else x for x in leaves]
        self.batch = {name: x.clone() for name, x in tensors.items() if not x.requires_grad}
        self.weights = nn.ParameterDict({name: x.detach().clone() for name, x in tensors.items() if x.requires_grad})

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        given = {**batch, **self.weights}
        leaves = [given[f"x{n}"].clone() if f"x{n}" in given else x for n, x in enumerate(self.leaves)]
        arguments, keywords = tree_unflatten(leaves, self.layout)
        results = [x for x in tree_leaves(self.operator(*arguments, **keywords)) if isinstance(x, Tensor)]
        real = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]
        terms = [(y.flatten() * torch.arange(1.0, y.numel() + 1).sin()).sum() for y in real if y.requires_grad]
        return {"loss": sum(terms, torch.zeros(())), **{f"y{n}": y for n, y in enumerate(real)}}


@functools.cache
def operators() -> dict[str, Any]:
    infos = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    return {
        ".".join(filter(None, [info.name, info.variant_test_name])): info
        for info in infos
        if info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    }


class Draws(TorchDispatchMode):
    """Notes whether an operator draws random numbers. The samples hide that, by restoring the generator."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.seen = self.seen or not torch.equal(before, torch.get_rng_state())
        return result


def in_eager(call: Call, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """The outputs and the gradients."""
    call = copy.deepcopy(call).to(dtype)
    outputs = call(**{key: x.to(dtype) if x.dtype == torch.float32 else x for key, x in call.batch.items()})
    gradients = torch.autograd.grad(outputs.pop("loss"), list(call.weights.values()), materialize_grads=True)
    return outputs | dict(zip(call.weights, gradients, strict=True))


def comparable_calls(info: Any) -> Iterator[tuple[Call, dict[str, Tensor]]]:
    """Each sample that eager PyTorch computes without random numbers."""
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            with Draws() as draws:
                expected = in_eager(call := Call(info.op, sample))
            if not draws.seen and all(x.layout == torch.strided for x in (*expected.values(), *call.batch.values())):
                yield call, expected


def is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(actual, expected)
    size = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return torch.allclose(actual.double(), expected.double(), rtol=1e-4, atol=1e-5 * max(size, 1), equal_nan=True)


def try_operator(name: str) -> tuple[str, Outcome, str]:
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # torch's older exporter prints a graph when it refuses one
    torch.manual_seed(0)
    outcome: Outcome = "not comparable"
    for call, expected in itertools.islice(comparable_calls(operators()[name]), SAMPLES):
        try:
            with runner.compile(call, call.batch, device="onnxruntime", optimizer={"name": "sgd", "lr": RATE}) as step:
                actual, after = step(call.batch), step.state_dict()
        except ExportError as error:
            return name, "refused", describe(error)
        except Exception as error:
            return name, "refused late", describe(error)
        for key, x in call.weights.items():  # the update of an infinite weight shows no gradient
            actual[key] = ((x - after[f"weights.{key}"]) / RATE).where(x.isfinite(), expected[key])
        for key, x in expected.items():
            if not (is_close(actual[key], x) or is_close(actual[key], in_eager(call, torch.float64)[key])):
                return name, "wrong", f"{key} is {actual[key].flatten()[:8].tolist()}, not {x.flatten()[:8].tolist()}"
        outcome = "right"
    return name, outcome, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1")
    counts: collections.Counter[Outcome] = collections.Counter()
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        for name, outcome, detail in pool.imap(try_operator, options.names or operators()):
            counts[outcome] += 1
            if outcome != "right":
                print(f"{name}: {outcome}: {detail}", flush=True)
    print(f"Of {counts.total()} operators: " + ", ".join(f"{count} {name}" for name, count in counts.most_common()))
    too_few = not options.names and counts["right"] < FEWEST_RIGHT
    sys.exit(bool(counts["wrong"] or counts["refused late"] or too_few))


if __name__ == "__main__":
    main()
