"""Micro-batches give the update of one large batch, or the job says why not."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import failure, passes

PARTS = ("batch_size=2", "mode.global_batch_size=6")


class Scorer(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.layers, self.reduction = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.1)), reduction
        self.norm = nn.BatchNorm1d(5) if reduction == "normalized" else nn.Identity()

    def forward(self, x, labels):
        total = F.cross_entropy(self.norm(self.layers(x).mT), labels, reduction="sum")
        divisors = {"tokens": (labels >= 0).sum(), "sum": 1}
        return {"loss": total / divisors.get(self.reduction, labels.numel())}


def scorer(reduction):
    """Only the last micro-batch has fewer labels."""
    torch.manual_seed(0)
    labels = torch.randint(5, (6, 8))
    labels[4:, 1:] = -100
    return Scorer(reduction), {"x": torch.randn(6, 8, 4), "labels": labels}


def job(reduction):
    return (
        "device=cpu",
        "mode=train",
        "model=custom",
        f"model.factory={__name__}.scorer",
        f"model.args.reduction={reduction}",
    )


@pytest.mark.parametrize(("reduction", "pair"), [("tokens", "2 and 3"), ("sum", "1 and 2")])
def test_a_loss_that_does_not_add_up_fails(reduction, pair):
    assert f"micro-batches {pair} have a mean loss" in failure("accumulation", *job(reduction), *PARTS).reason
    assert "accumulation" not in passes(*job(reduction)).checks


@pytest.mark.parametrize("reduction", ["rows", "normalized"])
def test_a_mean_over_rows_passes(reduction):
    assert passes(*job(reduction), *PARTS).checks["accumulation"].passed


def test_the_difference_can_be_accepted():
    assert "mean loss" in passes(*job("tokens"), *PARTS, "mode.require=ran").checks["accumulation"].reason
