"""Backends for torch.compile with a planted fault."""

import os
import time

import torch


def calls(graph, name):
    return [node for node in graph.graph.nodes if getattr(node.target, "__name__", node.target) == name]


def wrong_tanh(graph, inputs):
    for node in calls(graph, "tanh"):
        node.op, node.target = "call_function", torch.nn.functional.hardtanh
    graph.recompile()
    return graph


def wrong_fusion(graph, inputs):
    """Each operator is right by itself."""
    for node in calls(graph, "tanh"):
        if node.args[0] in calls(graph, "sin"):
            node.args = node.args[0].args
    graph.recompile()
    return graph


def lacks_tanh(graph, inputs):
    class Lowering(torch.fx.Interpreter):
        def run_node(self, node):
            if node in calls(graph, "tanh"):
                raise NotImplementedError("no kernel")
            return super().run_node(node)

    Lowering(graph).run(*inputs)
    return graph


def aborts(graph, inputs):
    if calls(graph, "tanh"):
        os.abort()
    return graph


def hangs(graph, inputs):
    if calls(graph, "tanh"):
        time.sleep(600)
    return graph


torch._dynamo.register_backend(wrong_tanh, "registered_wrong_tanh")


class Wave(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(torch.sin(3 * x)) + x


def model():
    layers = torch.nn.Linear(4, 4), Wave(), torch.nn.Linear(4, 4), Wave()
    return torch.nn.Sequential(*layers)


def fails_and_then_aborts(graph, inputs):
    if os.environ.get("HAS_FAILED"):
        os.abort()
    os.environ["HAS_FAILED"] = "1"
    raise NotImplementedError("no kernel")
