"""What a case runs. These only describe it: plain.py runs one without runner, and checking.py with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from torch import nn
from torch.optim import Optimizer

Sample = tuple[Any, ...]
RATE = 0.05  # of the plain SGD that trains a case without an optimizer of its own
RANKS = 2


@dataclass(frozen=True)
class Compiled:
    """A model under inductor."""

    model: nn.Module
    sample: Sample
    other_samples: Sequence[Sample] = ()
    training: bool = False


@dataclass(frozen=True)
class Kernel:
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    sample: Sample
    other_samples: Sequence[Sample] = ()


@dataclass(frozen=True)
class File:
    """An ONNX file on a runtime, and a model that computes the same."""

    model: nn.Module
    sample: Sample
    graph: onnx.ModelProto
    device: str


@dataclass(frozen=True)
class Quantized:
    """A model and a function that quantizes it. `simulate` gives a model that computes the same in float."""

    model: nn.Module
    sample: Sample
    quantize: Callable[[nn.Module], nn.Module]
    simulate: Callable[[nn.Module], nn.Module]


@dataclass(frozen=True)
class Update:
    """Training with an optimizer. `right` makes one that is known to compute the same update correctly."""

    model: nn.Module
    sample: Sample
    optimizer: Callable[[nn.Module], Optimizer]
    right: Callable[[nn.Module], Optimizer]
    compiled: bool = False


@dataclass(frozen=True)
class Sharded:
    """Training on two ranks. They get the same rows, unless the plan is one that divides them."""

    model: nn.Module
    sample: Sample
    plan: Callable[..., None]
    divides_rows: bool = False


Program = Compiled | Kernel | File | Quantized | Update | Sharded


@dataclass(frozen=True)
class Case:
    report: str  # the path of an issue or a pull request on GitHub
    fault: str
    build: Callable[[], Program]
    library: str | None = None  # the folder in .venvs with the release that has the fault, unless ours has it
    twin: Callable[[], Program] | None = None  # a correct program beside it, on the same release
    fixed: str | None = None  # without such a twin: the folder of a release without the fault, unless ours is one
    known: bool = False  # the checks were written with this fault in mind, so it is counted apart

    @property
    def name(self) -> str:
        return self.build.__name__

    def side(self, side: str) -> tuple[Callable[[], Program], str | None]:
        """The program of the "fault" or of the "twin", and its library."""
        if side == "fault":
            return self.build, self.library
        if self.twin:
            return self.twin, self.library
        return self.build, self.fixed
