"""Functions for `optimizer.factory`, and backends for torch.compile with a fault in the update alone."""

import random
from collections import deque

import torch
from torch import nn


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 10))


def _by_rank(model):
    parameters = list(model.parameters())
    return [p for p in parameters if p.ndim == 2], [p for p in parameters if p.ndim != 2]


def muon(model, lr=0.02):
    matrices, others = _by_rank(model)
    return [torch.optim.Muon(matrices, lr=lr), torch.optim.AdamW(others, lr=lr / 10)]


def adafactor(model, lr=0.02):
    return torch.optim.Adafactor(model.parameters(), lr=lr, weight_decay=0.01)


def two_groups(model, lr=0.01):
    matrices, others = _by_rank(model)
    return torch.optim.Adam(
        [{"params": matrices, "weight_decay": 0.01}, {"params": others, "lr": lr / 4, "weight_decay": 0.008}], lr=lr
    )


def one_of_each(model):
    """For the perceptron."""
    return [*muon(model[1]), adafactor(model[3]), two_groups(model[4])]


class History:
    def __init__(self):
        self.norms = deque(maxlen=3)


class Odd(torch.optim.Optimizer):
    """Signs with noise. Its state is of many kinds, and partly outside `state_dict`."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr, "shrink": 1.0})
        self.calls, self.dice = 0, random.Random(0)

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["shrink"] *= self.dice.uniform(0.8, 1)
            for p in group["params"]:
                if not (state := self.state[p]):
                    state.update(sums=[torch.zeros_like(p, dtype=torch.float64)], history=History(), up=False)
                state["sums"][0] += p.grad
                state["history"].norms.append(float(p.grad.norm()))
                state["up"] = not state["up"]
                size = group["shrink"] + 1 / self.calls + state["up"] + min(sum(state["history"].norms), 1)
                p -= group["lr"] * size * (state["sums"][0].sign() + torch.randn_like(p) / 100)


class CountsElsewhere(torch.optim.SGD):
    calls = 0

    def step(self):
        CountsElsewhere.calls += 1
        self.param_groups[0]["lr"] = 0.1 / CountsElsewhere.calls
        super().step()


class CountsInPython(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["step"] = self.state[p].get("step", 0) + 1
                p -= group["lr"] / self.state[p]["step"] * p.grad


class DecaysTwiceAsAList(torch.optim.SGD):
    """Its foreach path is wrong on every device, the reference included."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"] * (2 if group["foreach"] else 1):
                p *= 0.999
        super().step()


def in_the_update(change, otherwise=lambda graph, inputs: graph):
    """A backend that is right for the model. `change(graph, inputs)` returns what runs for an update's graph."""

    def backend(graph, inputs):
        is_update = any(node.op == "placeholder" and node.name.endswith("_grad") for node in graph.graph.nodes)
        return (change if is_update else otherwise)(graph, inputs)

    return backend


def _baking(is_baked):
    """Some tensors, chosen by name and value, keep the values that they had when the graph was compiled."""

    def change(graph, inputs):
        values = dict(zip((node for node in graph.graph.nodes if node.op == "placeholder"), inputs, strict=True))
        values |= {node: getattr(graph, node.target) for node in graph.graph.nodes if node.op == "get_attr"}
        baked = {node: x.clone() for node, x in values.items() if is_baked(node.name, x)}

        class Baked(torch.fx.Interpreter):
            def run_node(self, node):
                value = super().run_node(node)
                return baked[node].clone() if node in baked else value

        return Baked(graph).run

    return in_the_update(change)


def _replacing(old, new, when=lambda graph: True):
    def change(graph, inputs):
        for node in graph.graph.nodes if when(graph) else ():
            node.args, node.kwargs = torch.fx.node.map_aggregate(
                (node.args, node.kwargs), lambda x: new if type(x) is type(old) and abs(x - old) < 1e-9 else x
            )
        graph.recompile()
        return graph

    return in_the_update(change)


def _takes_the_rate(graph):
    return any(node.op == "placeholder" and "_lr_" in node.name for node in graph.graph.nodes)


def _fails(graph, inputs):
    raise NotImplementedError("no kernel")


bakes_the_rate = _baking(lambda name, x: "_lr_" in name)
bakes_the_count = _baking(lambda name, x: "step" in name)
keeps_old_gradients = _baking(lambda name, x: name.endswith("grad"))
wrong_after_a_recompile = _replacing(0.999, 0.998, _takes_the_rate)
other_groups_rate = _replacing(0.0025, 0.01)
other_groups_decay = _replacing(0.008, 0.01)
drops_muons_decay = _replacing(1 - 0.02 * 0.1, 1.0)
muons_rate_off = _replacing(-0.02 * (16 / 12) ** 0.5, -0.021 * (16 / 12) ** 0.5)
wrong_newton_schulz = _replacing(3.4445, 3.3)
lacks_the_update = in_the_update(_fails)
