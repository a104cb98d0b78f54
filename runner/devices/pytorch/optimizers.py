"""A step's optimizer in torch. `make_optimizer` is the one way to get it, for devices and for the reference."""

from __future__ import annotations

import dataclasses
import inspect
from abc import ABC, abstractmethod
from typing import Any, Callable, Mapping

import torch
from torch import Tensor

from runner.devices.pytorch.optimizer_state import OptimizerState
from runner.errors import DeviceUnavailable, InvalidInput, raising
from runner.host.imports import resolve
from runner.host.seeding import seeded
from runner.protocol.optimizer import Optimizer
from runner.step import LAYOUT, Step, Tensors, assign, slot_name

FAST_PATHS = ("fused", "foreach")  # keys of a parameter group that must not change the result


class TorchOptimizer(ABC):
    """One or more of torch's optimizers, which take each step together. Their state goes by the parameters' names."""

    def __init__(self, step: Step, members: list[torch.optim.Optimizer]) -> None:
        self.members = members
        self.step_member: Callable[[torch.optim.Optimizer], object] = lambda member: member.step()
        self._parameters = step.trainable()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    def gradients(self) -> Tensors:
        """The parameters' own, where they have one."""
        return {name: p.grad for name, p in self._parameters.items() if p.grad is not None}

    def set_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """To copies, since an optimizer may write to them or keep them."""
        for name, p in self._parameters.items():
            p.grad = torch.empty_like(p).copy_(gradients[name]) if name in gradients else None

    def zero_grad(self) -> None:
        self.set_gradients({})

    def create_state(self) -> None:  # noqa: B027
        """Before the first update, once the gradients are there. A reset then keeps the tensors that this has made."""

    @abstractmethod
    def update(self, rate: float, number: int) -> None:
        """`rate` is the schedule's, and `number` steps have been taken before."""

    @abstractmethod
    def read(self) -> Tensors:
        """The slots of a State. They are its own tensors, where they lie."""

    @abstractmethod
    def write(self, slots: Mapping[str, Tensor], number: int) -> None:
        """Without `slots` it keeps its own."""


class _BuiltIn(TorchOptimizer):
    def __init__(self, step: Step, spec: Optimizer) -> None:
        super().__init__(step, [torch_optimizer(spec, step.parameter_groups())])
        self._slots, self._state = spec.slots, self.members[0].state
        # torch makes these in the first step, but they must be there to be written before it.
        for p in self._parameters.values():
            self._state[p].update({slot: torch.zeros_like(p) for slot in spec.slots}, step=torch.tensor(0.0))

    def update(self, rate: float, number: int) -> None:
        for group in self.groups:
            group["lr"] = rate
        self.step_member(self.members[0])

    def read(self) -> Tensors:
        parameters = self._parameters.items()
        return {slot_name(name, slot): self._state[p][slot] for name, p in parameters for slot in self._slots}

    def write(self, slots: Mapping[str, Tensor], number: int) -> None:
        assign(self.read(), slots)
        for p in self._parameters.values():
            self._state[p]["step"].fill_(number)


class _Custom(TorchOptimizer):
    """The schedule's rate is a factor on each group's own."""

    def __init__(self, step: Step, spec: Optimizer) -> None:
        with seeded(step.seed):
            super().__init__(step, _from_factory(step, spec))
        self._seed, self._state = step.seed, OptimizerState(self.members, step.weights())

    def create_state(self) -> None:
        """As dynamo does while it traces. It ties its program to these tensors, and would compile again for others."""
        for member in self.members:
            initialize = getattr(member, "_init_group", None)
            if initialize and type(member).step.__module__.startswith("torch.optim"):
                _, *lists = inspect.signature(initialize).parameters  # which it fills with the group's tensors
                for group in member.param_groups:
                    initialize(group, *([] for _ in lists))
        self._state.keep_as_new()

    def update(self, rate: float, number: int) -> None:
        if not rate:  # some optimizers would move the weights even so
            return
        scaled = [(group, group["lr"]) for group in self.groups if rate != 1 and group.get("lr") is not None]
        for group, own in scaled:
            group["lr"] = own * rate
        try:
            with seeded(hash((self._seed, number)) % 2**32):  # so that one that draws numbers resumes exactly too
                for member in self.members:
                    self.step_member(member)
        finally:
            for group, own in scaled:
                group["lr"] = own

    def read(self) -> Tensors:
        return self._state.read()

    def write(self, slots: Mapping[str, Tensor], number: int) -> None:
        if LAYOUT in slots:
            self._state.write(slots)


def make_optimizer(step: Step) -> TorchOptimizer:
    """For the parameters of the step's own module, which must already lie where they are to be updated."""
    assert step.optimizer
    return (_Custom if step.optimizer.is_custom else _BuiltIn)(step, step.optimizer)


def rate_unit(step: Step) -> float:
    """The learning rate that 1 in the step's schedule stands for. Of a custom optimizer's, it is the largest."""
    if not (step.optimizer and step.optimizer.is_custom):
        return 1.0
    return max(float(group.get("lr") or 0) for group in make_optimizer(step.shared()).groups) or 1.0


def on_plain_path(step: Step) -> Step | None:
    """The step with its optimizer's loop over single tensors. None unless a custom one has asked for another path."""
    spec = step.optimizer
    if not (spec and spec.is_custom):
        return None
    if any(p.dtype == torch.float16 for p in step.trainable().values()):
        return None  # the loop's squares underflow there, and those of a fused kernel do not
    if not any(group.get(key) is True for group in make_optimizer(step.shared()).groups for key in FAST_PATHS):
        return None

    def factory(model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        members = _members(call_factory(spec, model))
        for member in members:
            for group in member.param_groups:
                group.update(dict.fromkeys(group.keys() & FAST_PATHS, False))
        return members

    return dataclasses.replace(step, optimizer=dataclasses.replace(spec, factory=factory, args=None))


def torch_optimizer(spec: Optimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    if spec.name == "sgd":
        return torch.optim.SGD(groups, lr=spec.lr, momentum=spec.momentum)
    return torch.optim.AdamW(groups, lr=spec.lr, betas=(spec.beta1, spec.beta2), eps=spec.eps)


def call_factory(spec: Optimizer, model: torch.nn.Module) -> Any:
    factory = resolve(spec.factory, DeviceUnavailable) if isinstance(spec.factory, str) else spec.factory
    if not callable(factory):
        raise InvalidInput(f"optimizer.factory={spec.factory} is not a function")
    is_class = isinstance(factory, type) and issubclass(factory, torch.optim.Optimizer)
    with raising(InvalidInput, "the optimizer cannot be made"):
        return factory([p for p in model.parameters() if p.requires_grad] if is_class else model, **(spec.args or {}))


def _members(made: Any) -> list[Any]:
    return list(made) if isinstance(made, (list, tuple)) else [made]


def _from_factory(step: Step, spec: Optimizer) -> list[torch.optim.Optimizer]:
    trainable = step.trainable().keys()
    members = _members(call_factory(spec, step.model))
    if not (members and all(isinstance(each, torch.optim.Optimizer) for each in members)):
        found = ", ".join(type(each).__name__ for each in members) or "an empty list"
        raise InvalidInput(f"the optimizer's function must return a torch optimizer or a list of them, not {found}")
    groups = [group for member in members for group in member.param_groups]
    if not {id(p) for group in groups for p in group["params"]} <= set(map(id, step.model.parameters())):
        raise InvalidInput("the optimizer has parameters of another model. Use the model that its function is given")
    if step.trainable().keys() != trainable:
        raise InvalidInput("the optimizer's function changes requires_grad. Do that where the model is made")
    if spec.is_scheduled and any(group.get("lr") is None for group in groups):
        raise InvalidInput("a schedule needs an lr in each of the optimizer's parameter groups")
    return members
