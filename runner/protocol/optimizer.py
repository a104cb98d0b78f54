"""The optimizer and its schedule as data, because each vendor brings optimizer classes of its own."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

WARMUP_START = 1e-7


@dataclass(frozen=True)
class Schedule:
    """A constant learning rate or, given `warmup`, a linear rise over that share of `steps` and a linear fall."""

    peak: float
    warmup: float | None = None
    steps: int = 1

    def rate(self, step: int) -> float:
        rising = self.rising
        height = step / rising if step < rising else max(self.steps - step, 0) / max(self.steps - rising, 1)
        return self.lowest + (self.peak - self.lowest) * height

    @property
    def rising(self) -> int:
        return int(self.steps * (self.warmup or 0))

    @property
    def lowest(self) -> float:
        return self.peak if self.warmup is None else min(WARMUP_START, self.peak)


@dataclass(frozen=True)
class Optimizer:
    """torch.optim's SGD or AdamW. The metadata holds the ranges that the config's schema enforces."""

    name: Literal["sgd", "adamw"]
    lr: float = field(metadata={"ge": 0})
    momentum: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    beta1: float = field(default=0.9, metadata={"ge": 0, "lt": 1})
    beta2: float = field(default=0.999, metadata={"ge": 0, "lt": 1})
    eps: float = field(default=1e-8, metadata={"gt": 0})
    weight_decay: float = field(default=0.0, metadata={"ge": 0})
    warmup: float | None = field(default=None, metadata={"ge": 0, "le": 1})
    max_grad_norm: float | None = field(default=None, metadata={"gt": 0})

    @property
    def slots(self) -> tuple[str, ...]:
        """The tensors kept for each parameter, under torch.optim's names. All start at zero."""
        if self.name == "adamw":
            return ("exp_avg", "exp_avg_sq")
        return ("momentum_buffer",) if self.momentum else ()

    def decay(self, rank: int) -> float:
        """The weight decay of a parameter of this rank: none on biases and norms."""
        return self.weight_decay if rank > 1 else 0.0

    def schedule(self, steps: int) -> Schedule:
        return Schedule(self.lr, self.warmup, steps)
