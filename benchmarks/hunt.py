"""PyTorch's own samples of operators and modules, through a compiler and `runner.check`.

It prints each sample that does not match. Settle those against float64, without runner, before you call one a fault.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import importlib
import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import runner
from benchmarks.operators import Draws
from runner.checks.judging import NAN_IN_EAGER
from runner.checks.pair.judging import LEFT_OPEN
from runner.errors import InvalidInput, describe

LOOKED_AT = 200  # samples of one operator, of which a few are chosen
LONGEST_S = 180  # for those few
DTYPES = ("float32", "bfloat16", "float16", "int64", "int32", "int8", "uint8", "bool")
Outcome = Literal["matched", "wrong", "refused", "not exported", "not comparable", "crashed"]


class Sample(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Call(nn.Module):
    """As a module, so that the weights of a module within it are compiled too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, arguments: Any, keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def sources(dtype: torch.dtype) -> dict[str, Callable[[], Iterator[Sample]]]:
    operators = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    modules = importlib.import_module("torch.testing._internal.common_modules").module_db
    found: dict[str, Callable[[], Iterator[Sample]]] = {
        info.full_name: functools.partial(_of_operator, info, dtype)
        for info in operators
        if dtype in info.supported_dtypes("cpu") and "empty" not in info.name  # whose values are arbitrary
    }
    if dtype.is_floating_point:
        found |= {info.name: functools.partial(_of_module, info, dtype) for info in modules}
    return found


def _of_operator(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    for each in info.sample_inputs("cpu", dtype, requires_grad=has_gradient and dtype.is_floating_point):
        yield Sample(info.op, (each.input, *each.args), each.kwargs)


def _of_module(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    for each in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=True):
        module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs).to(dtype)
        yield Sample(module, each.forward_input.args, each.forward_input.kwargs)


def chosen(samples: Iterator[Sample], count: int) -> list[tuple[int, Sample]]:
    """With their numbers, and spread over those that have elements and draw no random numbers."""
    usable = []
    for number, sample in enumerate(itertools.islice(samples, LOOKED_AT)):
        with contextlib.suppress(Exception), Draws() as draws, torch.no_grad():
            result = sample.function(*sample.arguments, **sample.keywords)
            tensors = [x for x in tree_leaves((sample.arguments, sample.keywords, result)) if isinstance(x, Tensor)]
            is_plain = all(x.layout == torch.strided and x.numel() and not x.is_complex() for x in tensors)
            if is_plain and not draws.seen and any(x.numel() > 1 for x in tensors):
                usable.append((number, sample))
    return usable[:: -max(len(usable) // count, 1)][:count]


def try_sample(sample: Sample, device: str) -> tuple[Outcome, str]:
    call = Call(sample.function)
    try:
        checked = runner.check(call, (sample.arguments, sample.keywords), reference=call, device=device)
    except InvalidInput as error:
        return "not comparable", describe(error)
    if checked:
        return "matched", ""
    if "was not run" in (message := str(checked.message)) or NAN_IN_EAGER in message or LEFT_OPEN in message:
        return "not comparable", message
    if "cannot export" in message:
        return "not exported", message
    return "wrong" if any(row["result"] == "failed" for row in checked.tensors) else "refused", message


def _try_all(source: Callable[[], Iterator[Sample]], device: str, count: int, results: Connection) -> None:
    for stream in (1, 2):  # compilers print as they refuse
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.manual_seed(0)
    for number, sample in chosen(source(), count):
        results.send((number, *try_sample(sample, device)))


def hunt(source: Callable[[], Iterator[Sample]], device: str, count: int) -> Iterator[tuple[int, Outcome, str]]:
    """In a process of its own, since a compiler may crash or hang."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_try_all, args=(source, device, count, theirs))
    process.start()
    theirs.close()
    process.join(LONGEST_S)
    process.kill()
    process.join()
    with contextlib.suppress(EOFError):
        while True:
            yield ours.recv()
    if process.exitcode:
        yield -1, "crashed", f"exit code {process.exitcode}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("names", nargs="*", default=["*"], help="patterns, such as 'nn.*'; by default all")
    parser.add_argument("--samples", type=int, default=3, help="of each operator or module")
    parser.add_argument("--dtype", default="float32", choices=DTYPES, help="of the samples")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    for module in ("runner.api.checking", "runner.export.fx2onnx", "torch._inductor.compile_fx"):
        importlib.import_module(module)
    counts: collections.Counter[Outcome] = collections.Counter()
    for name, source in sources(getattr(torch, options.dtype)).items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.names):
            for number, outcome, detail in hunt(source, options.device, options.samples):
                counts[outcome] += 1
                if outcome != "matched":
                    print(f"{name}, sample {number}: {outcome}: {' '.join(detail.split())[:400]}", flush=True)
    print(f"Of {counts.total()} samples: " + ", ".join(f"{count} {name}" for name, count in counts.most_common()))


if __name__ == "__main__":
    main()
