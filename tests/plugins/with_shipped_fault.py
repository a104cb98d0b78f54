"""The fusing device, with one of the faults that only the shipped program has."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.devices.pytorch.executable import backward_nodes
from runner.errors import Phase
from runner.protocol.job import DeviceSettings
from runner.step import State, Step, Tensors
from tests.plugins.fault_kinds import NORMS_BACKWARD, PRODUCTS_BACKWARD, Call
from tests.plugins.fusing import Fuser, Fusing, FusingExecutable, Fusion, Operator
from tests.plugins.shipped_kinds import (
    SHIPPED_KINDS,
    InPair,
    Late,
    ShippedFault,
    ShippedKind,
    StaleInput,
    StaleWeight,
    Survey,
)

FIRED = "fault_fired"  # a file in the folder of each program that has run the wrong code


def has_fired(job_folder: Path, program: str = "train") -> bool:
    return (job_folder / "compile" / program / FIRED).exists()


class WithShippedFault(Fusing):
    """`kind` is a position in SHIPPED_KINDS. The fault is in every program that has its site."""

    def __init__(self, settings: DeviceSettings, arithmetic: str, kind: int, site: str, late_step: int) -> None:
        super().__init__(settings, arithmetic)
        self._fault = ShippedFault(SHIPPED_KINDS[kind], site, late_step)

    def compile(self, step: Step, folder: Path) -> "ShippedExecutable":
        return ShippedExecutable(step, self.arithmetic, self._fault, folder)


class ShippedExecutable(FusingExecutable):
    def __init__(self, step: Step, arithmetic: str, fault: ShippedFault | None, folder: Path | None = None) -> None:
        super().__init__(step, arithmetic)
        self._folder = folder
        self.fuser: _Planter = _Planter(step, arithmetic, fault)
        self.gradients: Tensors = {}  # of the last step
        self._calls = 0
        self._stale_inputs: Tensors = {}
        if fault and isinstance(fault.kind, StaleInput) and fault.site in step.sample:
            self._stale_inputs[fault.site] = step.sample[fault.site].clone()

    def survey(self) -> Survey:
        """Of the last step."""
        pairs = dict.fromkeys(fusion.pair for fusion in self.fuser.fusions)
        return Survey(self.step.model, list(self.step.sample), list(self.fuser.operators), list(pairs))

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        self._calls += 1
        self.fuser.clocks = {"step number": self.step_number + 1, "calls": self._calls}
        outputs = super().call(batch | self._stale_inputs, rate, randomness)
        if self._folder and (self.fuser.has_fired or self._stale_inputs):
            (self._folder / FIRED).touch()
        return outputs

    def write_state(self, state: State) -> None:
        super().write_state(state)
        if isinstance(self.fuser.kind, StaleWeight) and self.fuser.kind.is_refreshed_by_write_state:
            self.fuser.copy_weight()

    def _gradients(self, batch: Tensors) -> Tensors:
        outputs = super()._gradients(batch)
        self.gradients = {name: p.grad for name, p in self.step.trainable().items() if p.grad is not None}
        return outputs

    def _backward(self, loss: Tensor, gradient: Tensor) -> None:
        self.fuser.hook_into_backward_pass(loss)
        super()._backward(loss, gradient)


class _Planter(Fuser):
    def __init__(self, step: Step, arithmetic: str, fault: ShippedFault | None) -> None:
        super().__init__(step.model)
        self.kind: ShippedKind | None
        self.kind, self._site, self._late_step = fault or (None, "", 0)
        self._arithmetic = arithmetic
        self.has_fired = False
        self.clocks: dict[str, int] = {}  # both are 1 in the first step
        self.operators: dict[Operator, None] = {}
        self._weight = step.weights().get(self._site) if isinstance(self.kind, StaleWeight) else None
        self.copy_weight()

    def copy_weight(self) -> None:
        self._stale_weight = None if self._weight is None else self._weight.detach().clone()

    def run_forward(self, operator: Operator, fusions: list[Fusion], func: Any, args: Any, kwargs: Any) -> Any:
        self.operators[operator] = None
        if not (wrong := self._replacement(operator, fusions)):
            return func(*self._with_stale_weight(args, "forward"), **kwargs)
        self.has_fired = True
        results = wrong(Call(func, tuple(args), kwargs, self._arithmetic, torch.default_generator))
        self.forget_unrounded()  # which is from before the fault, and would hide it from the next operator
        return results

    def run_backward(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.overloadpacket.__name__ in (*PRODUCTS_BACKWARD, *NORMS_BACKWARD):
            args = self._with_stale_weight(args, "backward")
        return func(*args, **kwargs)

    def hook_into_backward_pass(self, loss: Tensor) -> None:
        """The gradient of a sum dispatches no operator that could be replaced."""
        if isinstance(self.kind, InPair) and self.kind.backward:
            nodes = {node._sequence_nr(): node for node in backward_nodes(loss)}
            for fusion in self._at_the_site(self.fusions):
                self.has_fired = True
                self.kind.backward(fusion, nodes, self._arithmetic)

    def _replacement(self, operator: Operator, fusions: list[Fusion]) -> Any:
        """The wrong form of this operator, if the fault acts on it now."""
        if isinstance(self.kind, InPair) and self._at_the_site(fusions):
            return self.kind.forward
        if isinstance(self.kind, Late) and str(operator) == self._site:
            return self.kind.forward if self.clocks[self.kind.clock] >= self._late_step else None
        return None

    def _at_the_site(self, fusions: list[Fusion]) -> list[Fusion]:
        return [fusion for fusion in fusions if str(fusion.pair) == self._site]

    def _with_stale_weight(self, args: Any, phase: Phase) -> Any:
        if not isinstance(self.kind, StaleWeight) or self.kind.phase != phase:
            return args
        return [self._stale(x) if isinstance(x, Tensor) else x for x in args]

    def _stale(self, x: Tensor) -> Tensor:
        """If `x` is the weight or a view of it, the same view of the copy."""
        weight, copy = self._weight, self._stale_weight
        if weight is None or copy is None or x.untyped_storage() is not weight.untyped_storage():
            return x
        self.has_fired = True
        return copy.as_strided(x.shape, x.stride(), x.storage_offset() - weight.storage_offset())
