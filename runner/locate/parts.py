"""Cutting a step into the calls of its modules, each with what the reference gave it."""

from __future__ import annotations

import dataclasses
import inspect
import re
from dataclasses import dataclass, field
from typing import Any, ContextManager

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from runner.checks.zero_init import zero_init_replacements
from runner.devices.deterministic import switched_off
from runner.locate.harness import INPUT, OUTPUT, SLOT, TARGET, ModuleHarness, numbered
from runner.locate.symbolic import varied_axes
from runner.origins import calling_line, watching_modules
from runner.protocol.optimizer import Optimizer, Schedule
from runner.reference import Reference
from runner.step import Step, Tensors, snapshot

FOR_PARTS = Optimizer("sgd", 0.01, momentum=0.9)  # in place of a custom one, whose function needs the whole model


@dataclass(frozen=True)
class Part:
    name: str  # in the user's model
    module: nn.Module
    step: Step
    harness: dict[str, Any] = field(default_factory=dict)  # its ModuleHarness's arguments; empty for the whole model
    source: str = ""  # the file and line from which the model calls it

    @property
    def type(self) -> str:
        return type(self.module).__name__

    def in_the_model(self, text: str) -> str:
        """`text` with each line of the harness replaced by the model's own line."""
        return re.sub(rf"{re.escape(inspect.getfile(ModuleHarness))}:\d+", lambda _: self.source, text)

    @property
    def path(self) -> str:
        """Of its module, in its step's."""
        return self.harness.get("path", self.step.root)


@dataclass
class Call:
    """What a module was given, what it returned, and the gradients that came back to it."""

    structure: Any = None  # its arguments and keywords, with a slot for each tensor. None stands for an update alone
    inputs: Tensors = field(default_factory=dict)
    differentiated: list[str] = field(default_factory=list)  # the inputs that need a gradient
    outputs: Tensors = field(default_factory=dict)
    gradients: Tensors = field(default_factory=dict)  # of the outputs
    source: str = ""

    @classmethod
    def of(cls, arguments: Any, keywords: Any) -> Call:
        given = numbered(INPUT, (arguments, keywords))
        keys = iter(given)
        structure = tree_map(lambda x: SLOT + next(keys) if isinstance(x, Tensor) else x, (arguments, keywords))
        return cls(structure, snapshot(given), [key for key in given if given[key].requires_grad])


def whole(step: Step) -> Part:
    """The whole model on one micro-batch, with the weights that parity uses."""
    step = step.one_pass().shared(zero_init_replacements(step) if step.training else {})
    return Part("", step.model, step)


def children(part: Part) -> list[Part]:
    """The calls that its module makes of others, in order. Containers that are never called are skipped."""
    ran, recorder = part.step.shared(), _Recorder()
    run_passes(ran, watching_modules(ran.module.get_submodule(part.path), recorder.enter, recorder.leave))
    found = []
    for path, call in recorder.calls:
        if call.outputs:
            call.source = part.in_the_model(call.source)
            found.append(make_part(part.step, f"{part.name}.{path}".lstrip("."), part.module.get_submodule(path), call))
    return found


def forward_only(part: Part) -> Part:
    if not part.harness:
        return dataclasses.replace(part, step=dataclasses.replace(part.step, optimizer=None))
    inputs = {key: x for key, x in part.step.sample.items() if key.startswith(INPUT)}
    return make_part(part.step, part.name, part.module, Call(part.harness["call"], inputs, source=part.source))


def update_only(part: Part) -> Part | None:
    """The optimizer on its parameters, given their right gradients. None if it has none."""
    ran = part.step.shared()
    run_passes(ran)
    parameters = numbered(OUTPUT, list(ran.module.get_submodule(part.path).parameters()))
    gradients = {key: p.grad for key, p in parameters.items() if p.grad is not None}
    call = Call(outputs=snapshot(parameters), gradients=gradients, source=part.source)
    found = make_part(part.step, part.name, part.module, call)
    return found if found.step.training else None


def dummy_parameters(step: Step) -> Part:
    """A step that runs only the job's optimizer, on dummy parameters. A custom one gets those of the model."""
    generator, bare = torch.Generator().manual_seed(0), nn.Module()
    for name, shape in (("matrix", (4, 4)), ("vector", (4,))):
        bare.register_parameter(name, nn.Parameter(torch.randn(shape, generator=generator)))
    is_custom = step.optimizer and step.optimizer.is_custom
    module = step.shared().model if is_custom else bare
    values = snapshot(numbered(OUTPUT, list(module.parameters())))
    gradients = {key: torch.randn(x.shape, generator=generator) for key, x in values.items()}
    part = make_part(step, "", module, Call(outputs=values, gradients=gradients))
    own = dataclasses.replace(part.step, optimizer=step.optimizer, schedule=step.schedule, is_reading=False)
    return dataclasses.replace(part, step=dataclasses.replace(own, root=part.path if is_custom else ""))


def make_part(around: Step, name: str, module: nn.Module, call: Call) -> Part:
    outputs, targets, weights = call.outputs, {}, {}
    for key, gradient in call.gradients.items():
        if gradient.any() and gradient.isfinite().all() and outputs[key].isfinite().all():
            # As far from the output as that is from zero, so that its rounding hardly shows in the gradient.
            stretch = float(outputs[key].double().norm() / gradient.double().norm()) or 1.0
            targets[TARGET + key], weights[key] = outputs[key] - stretch * gradient, 0.5 / stretch
    in_training = around.training or getattr(around.module, "_in_training", False)
    harness = {"module": module, "path": name or "model", "call": call.structure, "in_training": in_training}
    offsets = {key: list(call.inputs[key].shape) for key in call.differentiated}
    harness.update(offsets=offsets if weights else {}, weights=weights)
    # Clipping ties each module's update to all the others.
    optimizer = dataclasses.replace(around.optimizer, max_grad_norm=None) if weights and around.optimizer else None
    sample = snapshot({**call.inputs, **targets})
    if around.takes_any_shape:
        harness["is_symbolic"] = True
    step = Step(ModuleHarness(**harness), sample, optimizer, around.schedule, around.seed, is_reading=around.is_reading)
    step = dataclasses.replace(step, takes_any_shape=around.takes_any_shape, varied_axes=varied_axes(around, sample))
    return with_stock_optimizer(Part(name, module, step, harness, call.source))


def with_stock_optimizer(part: Part) -> Part:
    if not (part.step.optimizer and part.step.optimizer.is_custom):
        return part
    step = dataclasses.replace(part.step, optimizer=FOR_PARTS, schedule=Schedule(FOR_PARTS.lr), is_reading=True)
    return dataclasses.replace(part, step=step)


def run_passes(own: Step, recording: ContextManager[None] | None = None) -> None:
    """Of a copy, on the host, where its parts are put together. A pass that is recomputed is not recorded again."""
    with switched_off(own.module):
        outputs = Reference(own).call(own, mode=recording)
        if own.training:
            outputs["loss"].backward()


class _Recorder:
    """Of the calls that the watched module makes itself."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, Call]] = []  # each with its module's path
        self._depth = 0

    def enter(self, name: str, _: nn.Module, arguments: Any, keywords: Any) -> None:
        self._depth += bool(name)
        if name and self._depth == 1:
            call = Call.of(arguments, keywords)
            call.source = calling_line(__file__)
            self.calls.append((name, call))

    def leave(self, name: str, _: nn.Module, arguments: Any, result: Any) -> Any:
        self._depth -= bool(name)
        if self._depth or not name:
            return None
        # A copy has a gradient of its own: the result may be an input, or be changed in place later.
        result = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, result)
        call = self.calls[-1][1]
        for key, tensor in numbered(OUTPUT, result).items():
            call.outputs[key] = tensor.detach().clone()
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient, key=key: call.gradients.update({key: gradient.clone()}))
        return result
