"""Backends and devices that are wrong only at further shapes, and models for them."""

import dataclasses
import os

import torch
from torch import nn
from torch.nn import functional

from runner.devices.base import Device
from runner.devices.pytorch.executable import EagerExecutable

GRAPHS = []  # for each one that `recording` has compiled: whether it is symbolic, and the keywords


def model(middle=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), middle or nn.GELU(), nn.Linear(16, 4))


def with_batch():
    return model(), {"input": torch.randn(2, 6, 8)}


def only_gelu():
    return nn.GELU(), {"input": torch.randn(2, 6, 8)}


def is_symbolic(inputs):
    return any(isinstance(x, torch.SymInt) for x in inputs)


def recording(graph, inputs, **keywords):
    GRAPHS.append((is_symbolic(inputs), keywords))
    return graph


def _in_symbolic_gelu(change):
    def backend(graph, inputs):
        for node in graph.graph.nodes if is_symbolic(inputs) else ():
            if node.target is functional.gelu:
                node.target = change
        graph.recompile()
        return graph

    return backend


def _loses_the_tail(x, **keywords):
    y = functional.gelu(x, **keywords)
    return y.index_fill(1, torch.tensor([x.shape[1] - 1]), 0) if x.shape[1] % 2 else y


def _steeper(x, **keywords):
    y = functional.gelu(x, **keywords)
    return y.detach() + 1.02 * (y - y.detach())


wrong_tail, wrong_gradient = _in_symbolic_gelu(_loses_the_tail), _in_symbolic_gelu(_steeper)


def lacks_symbolic_gelu(graph, inputs):
    if is_symbolic(inputs) and any(node.target is functional.gelu for node in graph.graph.nodes):
        raise NotImplementedError("no kernel for symbolic sizes")
    return graph


def aborts_at_symbolic_gelu(graph, inputs):
    try:
        return lacks_symbolic_gelu(graph, inputs)
    except NotImplementedError:
        os.abort()


class BreaksWhenLong(nn.Module):
    def forward(self, x):
        if x.shape[1] > 6:
            torch._dynamo.graph_break()
        return x.tanh()


class Flexible(Device):
    """It takes any shape in one program. `fault` names a method of its executable."""

    features = Device.features | {"dynamic_shapes"}

    def __init__(self, settings, fault="right", arithmetic="fp32"):
        super().__init__(settings)
        self.fault, self.arithmetic = fault, arithmetic

    def compile(self, step, folder):
        return _Remembering(step, self.fault)


class Static(Flexible):
    features = Device.features


class Lenient(Static):
    """It takes other shapes without declaring so."""

    def compile(self, step, folder):
        return super().compile(dataclasses.replace(step, takes_any_shape=True), folder)


class _Remembering(EagerExecutable):
    def __init__(self, step, fault):
        super().__init__(step)
        self.fault, self.lengths, self.kept = getattr(self, fault), [], {}

    def call(self, batch, rate, randomness):
        self.lengths.append(sum(next(iter(batch.values())).shape[:2]))  # of the rows and of a row
        return self.fault(super().call(batch, rate, randomness))

    def right(self, outputs):
        return outputs

    def on_return(self, outputs):
        """To a length that it had before another."""
        *earlier, length = self.lengths
        return _scaled(outputs) if length in earlier and length != earlier[-1] else outputs

    def after_shrinking(self, outputs):
        return _scaled(outputs) if self.lengths[1:] and self.lengths[-1] < self.lengths[-2] else outputs

    def keyed_on_the_length(self, outputs):
        return outputs if self.lengths[-1] == self.lengths[0] else self.kept.setdefault(self.lengths[-1], outputs)

    def at_odd_lengths(self, outputs):
        return _scaled(outputs) if self.lengths[-1] % 2 else outputs

    def in_dropout_at_odd_lengths(self, outputs):
        is_random = any(isinstance(each, nn.Dropout) and each.p for each in self.step.module.modules())
        return {key: x * torch.nan for key, x in outputs.items()} if is_random and self.lengths[-1] % 2 else outputs

    def wide_at_odd_lengths(self, outputs):
        return {key: x.double() if self.lengths[-1] % 2 else x for key, x in outputs.items()}


def _scaled(outputs):
    return {key: 1.01 * x for key, x in outputs.items()}
