"""The models of the tests of executables and profiles. Lines that a profile must point at are marked."""

import torch
from torch import nn
from torch.nn import functional as F


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(10, 10)

    def forward(self, x, label):
        logits = self.linear(x)
        return {"logits": logits, "loss": F.cross_entropy(logits, label)}


def classifier(seed=0):
    """With one sample that the model of seed 0 gets wrong."""
    torch.manual_seed(0)
    first, x = Classifier(), torch.randn(1, 10)
    torch.manual_seed(seed)
    return Classifier(), {"x": x, "label": first.linear(x).argmin(1)}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4)

    def forward(self, x):
        y, _ = self.lstm(x)  # lstm
        return F.log_softmax(y, -1)  # log_softmax


class Rectified(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(x + 1.4)  # relu


class SquaredSum(nn.Module):
    def forward(self, x):
        squares = x * x
        return squares.sum()  # sum


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.block0, self.block1, self.loss = Recurrent(), Rectified(), SquaredSum()

    def forward(self, x):
        return {"loss": self.loss(self.block1(self.block0(x)))}


def nested():
    return Nested(), {"x": torch.randn(5, 2, 3)}
