"""Models whose modules are called in the ways that make tapping them hard."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, *, x, mask):
        scores = (self.query(x) @ self.key(x).mT / 4).masked_fill(mask, -1e9)
        return {"mixed": scores.softmax(-1) @ x, "scores": scores}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(32, 32), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.linear(x)
        y += x
        return self.relu(y)


class Awkward(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.first, self.twice, self.attention, self.block = nn.Linear(8, 32), nn.Linear(32, 32), Attention(), Block()
        self.unused, self.head, self.recompute = nn.Linear(2, 2), nn.Linear(32, 5), recompute

    def forward(self, x, mask, label):
        x = self.twice(self.twice(self.first(x)).tanh())
        x = self.attention(x=x, mask=mask)["mixed"]
        x = checkpoint(self.block, x, use_reentrant=False) if self.recompute else self.block(x)
        logits = self.head(x.mean(1))
        return {"logits": logits, "loss": F.cross_entropy(logits, label)}


def model(recompute=False):
    mask = torch.ones(6, 6, dtype=torch.bool).triu(1)
    return Awkward(recompute), {"x": 3 * torch.randn(8, 6, 8), "mask": mask, "label": torch.randint(5, (8,))}


def recomputing():
    return model(recompute=True)


class Counting(nn.Module):
    """Changes a buffer in inference too, which no output shows."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("running_total", torch.zeros(8))

    def forward(self, x):
        self.running_total += x.sum(0)
        return {"y": self.linear(x)}


def counting():
    return Counting(), {"x": torch.randn(4, 8)}


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.pool = nn.Conv2d(4, 4, 1, groups=4, bias=False), nn.MaxPool2d(2)

    def forward(self, x):
        return {"loss": self.pool(self.scale(x)).square().mean()}


def pooling_near_ties():
    """As in the flat parts of a photograph."""
    return Pooling(), {"x": 1 + 1e-4 * torch.randn(2, 4, 16, 16)}


class ClassToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.mix = nn.Parameter(torch.randn(1, 4)), nn.Linear(4, 4)

    def forward(self, x):
        return {"y": self.mix(self.token.expand(len(x), -1)) + x}


def with_a_class_token():
    return ClassToken(), {"x": torch.randn(3, 4)}
