"""Correct models with activation checkpointing."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Recomputing(nn.Module):
    """`part` names the method that is recomputed. It is called twice."""

    def __init__(self, part, checkpointed, **options):
        super().__init__()
        self.part, self.checkpointed, self.options = part, checkpointed, {"use_reentrant": False, **options}
        self.first, self.inner, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.norm, self.drop, self.lstm = nn.BatchNorm1d(4), nn.Dropout(0.3), nn.LSTM(8, 8)

    def plain(self, x):
        return self.inner(x).tanh()

    def normalized(self, x):
        return self.norm(self.inner(x)).tanh()

    def random(self, x):
        x = F.dropout(self.inner(self.drop(x)), 0.2, self.training).tanh()
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1 * self.training)

    def recurrent(self, x):
        return self.lstm(x)[0]

    def routed(self, x):
        return x * self.inner(x).topk(2).values.sum(-1, keepdim=True).tanh()

    def nested(self, x):
        return (
            checkpoint(self.random, self.plain(x), **self.options) if self.checkpointed else self.random(self.plain(x))
        )

    def forward(self, x, y):
        x, part = self.first(x), getattr(self, self.part)
        for _ in range(2):
            x = checkpoint(part, x, **self.options) if self.checkpointed else part(x)
        return {"loss": (self.head(x) - y).square().mean()}


def model(part="plain", checkpointed=True, **options):
    torch.manual_seed(0)
    return Recomputing(part, checkpointed, **options), {"x": torch.randn(6, 4, 8), "y": torch.randn(6, 4, 3)}
