"""The optimizer and its schedule as data, because each vendor brings optimizer classes of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Callable, Literal, cast

from runner.errors import InvalidInput

WARMUP_START = 1e-7
GRADIENT = "gradient"  # the slot of KEEPS_GRADIENTS
Fall = Literal["linear", "cosine"]
# Where an update runs: in the device's own program, under torch.compile, in eager PyTorch on the device, on the host.
UpdateSite = Literal["device", "compiled", "eager", "host"]


@dataclass(frozen=True)
class Schedule:
    """A constant learning rate or, given `warmup`, a linear rise over that share of `steps` and then a fall."""

    peak: float
    warmup: float | None = None
    steps: int = 1
    fall: Fall = "linear"

    def rate(self, step: int) -> float:
        rising = self.rising
        height = step / rising if step < rising else max(self.steps - step, 0) / max(self.steps - rising, 1)
        if self.fall == "cosine" and step >= rising:
            height = (1 - math.cos(math.pi * height)) / 2
        return self.lowest + (self.peak - self.lowest) * height

    @property
    def rising(self) -> int:
        return int(self.steps * (self.warmup or 0))

    @property
    def lowest(self) -> float:
        return self.peak if self.warmup is None else min(WARMUP_START, self.peak)


@dataclass(frozen=True)
class Optimizer:
    """torch.optim's SGD or AdamW, or what `factory` makes. The metadata holds the ranges that the schema enforces."""

    name: Literal["sgd", "adamw", "custom"]
    lr: float = field(metadata={"ge": 0})  # 1 for a custom one, whose schedule is a factor on each group's own rate
    momentum: float = field(default=0.0, metadata={"ge": 0, "lt": 1})
    beta1: float = field(default=0.9, metadata={"ge": 0, "lt": 1})
    beta2: float = field(default=0.999, metadata={"ge": 0, "lt": 1})
    eps: float = field(default=1e-8, metadata={"gt": 0})
    weight_decay: float = field(default=0.0, metadata={"ge": 0})
    warmup: float | None = field(default=None, metadata={"ge": 0, "le": 1})
    max_grad_norm: float | None = field(default=None, metadata={"gt": 0})
    schedule: Fall | None = None
    factory: str | Callable[..., Any] | None = None
    args: dict[str, Any] | None = None

    @property
    def is_custom(self) -> bool:
        return self.name == "custom"

    @property
    def is_scheduled(self) -> bool:
        return self.warmup is not None or self.schedule is not None

    @property
    def slots(self) -> tuple[str, ...]:
        """The tensors kept for each parameter, under torch.optim's names. All start at zero.

        Those of a custom optimizer are not known before it has run.
        """
        if self == KEEPS_GRADIENTS:
            return (GRADIENT,)
        if self.name == "adamw":
            return ("exp_avg", "exp_avg_sq")
        return ("momentum_buffer",) if self.momentum else ()

    def decay(self, rank: int) -> float:
        """The weight decay of a parameter of this rank: none on biases and norms."""
        return self.weight_decay if rank > 1 else 0.0

    def rates(self, steps: int) -> Schedule:
        warmup = (self.warmup or 0.0) if self.is_scheduled else None
        return Schedule(self.lr, warmup, steps, self.schedule or "linear")

    def require_consistent(self) -> None:
        if not self.is_custom:
            if self.factory or self.args:
                raise InvalidInput(f"optimizer.factory and optimizer.args are for optimizer=custom, not {self.name}")
            return
        if not self.factory:
            raise InvalidInput("optimizer=custom needs optimizer.factory")
        plain = Optimizer("custom", 1.0)
        for key in ("lr", "weight_decay", "momentum", "beta1", "beta2", "eps"):
            if getattr(self, key) != getattr(plain, key):
                advice = f"Its function sets that, and can take it as optimizer.args.{key}"
                raise InvalidInput(f"optimizer.{key} does not apply to a custom optimizer. {advice}")


# For a device with the feature "gradients". It changes no weight, and its one slot is the latest step's gradient.
KEEPS_GRADIENTS = Optimizer(cast(Any, "gradients"), 0.0)
