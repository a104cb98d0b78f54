"""A step registered and compiled in an MLSDK context, in the way that each of its two exporters wants."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import itertools
import logging
import shutil
from abc import abstractmethod
from collections import deque
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, ContextManager

import torch

from runner.data import BatchSource
from runner.devices.base import HostDriven, Span
from runner.devices.mncore.sdk import Contexts, Sdk
from runner.devices.pytorch.optimizers import torch_optimizer
from runner.errors import InvalidInput, describe
from runner.protocol.optimizer import GRADIENT
from runner.step import State, Step, Tensors, assign, merged, slot_name, snapshot

log = logging.getLogger(__name__)

Program = Callable[[Tensors], Any]
MODEL, OPTIMIZER, CODEGEN = "model", "optimizer", "codegen"
ALIAS = "returned_"  # for an output named like an input; PFN's examples keep the two apart
COUNTER = slot_name("", "step")  # the optimizer's own count of steps, which a State holds as one number


@dataclass(frozen=True)
class Compiler:
    sdk: Sdk
    options: dict[str, Any]
    keywords: dict[str, Any]  # of Context.compile
    folder: Path
    saved: Path | None = None  # a program to load in place of compiling

    def compile(self, context: Any, function: Program, sample: Tensors, name: str, **keywords: Any) -> Any:
        options = {**self.options, **keywords.pop("options", {})}
        if self.saved:
            return context.load_codegen_dir(self.sdk.api.storage.path(str(self.saved / CODEGEN)))
        if self.sdk.early:
            keywords["name"] = name
        codegen_dir = self.sdk.api.storage.path(str(self.folder / name))
        with _announced_tracing():
            return context.compile(
                function, snapshot(sample), codegen_dir, options=options, **self.keywords, **keywords
            )


def _announced_tracing() -> ContextManager[Any]:
    """As torch.export does. transformers then avoids the branches on a tensor's values that the SDK cannot trace."""
    with suppress(ImportError, AttributeError):  # older versions of torch lack it
        return importlib.import_module("torch._export.utils")._compiling_state_context()
    return nullcontext()


class _Registered(HostDriven):
    """The model's tensors live on the device. Their host copies are stale until the context synchronizes."""

    legacy: bool
    context: Any  # None once it is closed

    def __init__(self, step: Step, compiler: Compiler, contexts: Contexts) -> None:
        super().__init__(step)
        self.compiler, self.api, self._contexts = compiler, compiler.sdk.api, contexts
        self.optimizer: Any = None
        self.rate = step.schedule.rate(0)
        self.rate_is_compiled_in = step.training and not compiler.sdk.rate_can_change(legacy=self.legacy)
        self._names = (f"{CODEGEN}{number or ''}" for number in itertools.count())
        for buffer in step.module.buffers():  # fx2onnx fails on a buffer that is a view
            buffer.data = buffer.clone(memory_format=torch.contiguous_format)
        self._start()
        self._slots_writable = self._can_send_slots()

    @abstractmethod
    def register(self) -> None:
        """Register the model's tensors and, in training, `self.optimizer`, which the first call creates."""

    @abstractmethod
    def compile_training(self, name: str) -> Program: ...

    @abstractmethod
    def send_rate(self) -> Tensors:
        """Get `self.rate` to the device. Returns any further inputs that this takes."""

    def slots(self) -> Tensors:
        return {}

    def forward(self, batch: Tensors) -> Tensors:
        outputs = self.step.module(**batch)
        return {ALIAS + key if key in batch else key: tensor for key, tensor in outputs.items()}

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        self._enter()
        self.rate = rate
        further = self.send_rate() if self.step.training and not self.rate_is_compiled_in else {}
        proxies = self._program()({**batch, **further})
        aliases = {ALIAS + key: key for key in batch}
        # Reading waits for the device. On pfvm:cuda the first `.cpu()` gives a tensor on the GPU.
        return snapshot({aliases.get(key, key): proxy.cpu().cpu() for key, proxy in proxies.items()})

    def read_state(self) -> State:
        """Without integer buffers, which no example of PFN's reads back."""
        self._synchronize()
        weights = {name: x for name, x in self.step.weights().items() if x.is_floating_point()}
        slots = {name: x for name, x in self.slots().items() if self._slots_writable and not name.endswith(COUNTER)}
        return State(snapshot(weights), snapshot(slots), self.step_number)

    def write_state(self, state: State) -> None:
        if state.slots and self.slots() and not self._slots_writable:
            raise InvalidInput("this MLSDK does not take the optimizer's state from the host, so a run cannot go on")
        self._synchronize()
        slots = self.slots() if self._slots_writable else {}
        registered = {**self.step.weights(), **slots}
        counters = {name: torch.full_like(x, state.step) for name, x in slots.items() if name.endswith(COUNTER)}
        for name, value in {**state.weights, **state.slots, **counters}.items():
            # The host's copy of an integer buffer may be stale even now.
            if not (value.is_floating_point() and torch.equal(registered[name], value)):
                assign(registered, {name: value})
                self._send(registered[name], value)
        self.step_number = state.step

    def save(self, folder: Path, *, alone: bool) -> None:
        shutil.copytree((self.compiler.saved or self.compiler.folder) / CODEGEN, folder / CODEGEN)

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        with self.api.trace_scope(str(folder / "mlsdk.pb")):  # for Perfetto
            deque(self.run(source, steps), 0)
        return []

    def close(self) -> None:
        if self.context:
            self._contexts.free(self.context)
        self.context = None

    def _start(self) -> None:
        """Start a new context from the host's tensors. That is how PFN's examples resume."""
        self.context = self._contexts.new()
        self._programs: dict[float | None, Program] = {}
        self.register()
        self._program()

    def _enter(self) -> None:
        if self._contexts.enter(self.context):
            return
        if hasattr(self.context, "load_codegen_dir") and not self.rate_is_compiled_in:
            self.compiler = dataclasses.replace(self.compiler, saved=self.compiler.saved or self.compiler.folder)
        self._start()

    def _synchronize(self) -> None:
        self._enter()
        self.context.synchronize()

    def _send(self, registered: torch.Tensor, value: torch.Tensor) -> None:
        self.context.get_registered_value_proxy(registered).load_from(value.contiguous(), clone=True)

    def _can_send_slots(self) -> bool:
        """No example of PFN's writes the optimizer's state, so this tries it on the smallest tensor."""
        slots = [x for name, x in self.slots().items() if not name.endswith(COUNTER)]
        if not slots:
            return True
        slot = min(slots, key=torch.numel)
        original = slot.clone()
        try:
            for value in (original + 1, original):
                self._send(slot, value)
                self.context.synchronize()
                if not torch.equal(slot, value):
                    raise RuntimeError("it does not come back")
        except Exception as error:
            log.warning(f"MLSDK does not take the optimizer's state from the host ({describe(error)}). It is omitted.")
            return False
        return True

    def _program(self) -> Program:
        """Where the SDK compiles the learning rate in, each rate has a program of its own over the same tensors."""
        key = self.rate if self.rate_is_compiled_in else None
        if key not in self._programs:
            name = next(self._names)
            if self.step.training:
                for group in self.optimizer.param_groups if self.optimizer else ():
                    group["lr"] = self.rate
                self._programs[key] = self.compile_training(name)
            else:
                self._programs[key] = self.compiler.compile(self.context, self._infer, self.step.sample, name)
        return self._programs[key]

    def _infer(self, batch: Tensors) -> Tensors:
        with torch.no_grad():
            return self.forward(batch)


class Fx2OnnxExecutable(_Registered):
    """The backward pass and the update are traced, so the optimizer is one of the SDK's."""

    legacy = False

    def register(self) -> None:
        module = self.step.module
        self.api.set_tensor_name_in_module(module, MODEL)
        for parameter in module.parameters():
            self.context.register_param(parameter)
        for buffer in module.buffers():
            self.context.register_buffer(buffer)
        if self.step.training:
            self._register_training_state()

    def _register_training_state(self) -> None:
        if self.optimizer is None:
            self._create_optimizer()
        self.api.set_buffer_name_in_optimizer(self.optimizer, OPTIMIZER)
        if not self.rate_is_compiled_in:  # in the order of PFN's one example with a schedule
            self._scheduler = self.api.MNCoreLRScheduler(self._host_scheduler, self.context)
        self.context.register_optimizer_buffers(self.optimizer)

    def _create_optimizer(self) -> None:
        """It gets the real rate, so a constant rate needs no scheduler. Zero becomes 1, as the scheduler multiplies."""
        self._rate_on_device = first = self.rate or 1.0
        self.optimizer = self._sdk_optimizer(first)
        self._host_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda _: self.rate / first)

    def compile_training(self, name: str) -> Program:
        return self.compiler.compile(self.context, self._train, self.step.sample, name)

    def send_rate(self) -> Tensors:
        if self.rate != self._rate_on_device:
            self._scheduler.step()
            self._rate_on_device = self.rate
        return {}

    def slots(self) -> Tensors:
        kept = getattr(self.optimizer, "state", {})
        return {
            slot_name(name, slot): value
            for name, parameter in self.step.trainable().items()
            for slot, value in kept.get(parameter, {}).items()
            if isinstance(value, torch.Tensor)
        }

    def _train(self, batch: Tensors) -> Tensors:
        self.optimizer.zero_grad()
        outputs = self.forward(batch)
        outputs["loss"].backward()
        outputs.update(self.step.clip_gradients())
        self.optimizer.step()
        return outputs

    def _sdk_optimizer(self, rate: float) -> Any:
        spec, groups = self.step.optimizer, self.step.parameter_groups()
        assert spec
        # No example of PFN's uses parameter groups, so they are passed only where the decay differs.
        parameters, decay = (groups if groups[1:] else groups[0]["params"]), groups[0]["weight_decay"]
        if spec.name == "sgd" and hasattr(self.api, "MNCoreSGD"):
            return self.api.MNCoreSGD(parameters, lr=rate, momentum=spec.momentum, dampening=0.0, weight_decay=decay)
        if spec.name == "sgd":  # its keywords are unknown: the rate, the decay, the momentum, the gradient's weight
            return self.api.MNCoreMomentumSGD(parameters, rate, decay, spec.momentum, 1.0)
        if "learning_rate" in inspect.signature(self.api.MNCoreAdamW).parameters:
            keywords: dict[str, Any] = {"learning_rate": rate, "beta1": spec.beta1, "beta2": spec.beta2}
        else:
            keywords = {"lr": rate, "betas": (spec.beta1, spec.beta2)}
        return self.api.MNCoreAdamW(parameters, eps=spec.eps, weight_decay=decay, **keywords)


class GradientsExecutable(Fx2OnnxExecutable):
    """For an update on the host, as in PFN's fine-tuning example. Each micro-batch adds to gradients on the device."""

    def _register_training_state(self) -> None:
        for name, parameter in self.step.trainable().items():
            if parameter.grad is None:  # the SDK knows it by its identity, so it is never replaced
                parameter.grad = torch.nn.Parameter(torch.zeros_like(parameter))
            self.api.set_tensor_name(parameter.grad, f"{GRADIENT}@{name.replace('.', '@')}")
            self.context.register_param(parameter.grad)

    def compile_training(self, name: str) -> Program:
        return self.compiler.compile(self.context, self._train, self.step.one_pass().sample, name)

    def send_rate(self) -> Tensors:
        return {}

    def slots(self) -> Tensors:
        return {slot_name(name, GRADIENT): p.grad for name, p in self.step.trainable().items() if p.grad is not None}

    def call(self, batch: Tensors, rate: float, randomness: bool) -> Tensors:
        self._enter()
        for gradient in self.slots().values():
            self._send(gradient, torch.zeros_like(gradient))
        one_pass = super().call
        return merged([one_pass(part, rate, randomness) for part in self.step.split(batch)])

    def _train(self, batch: Tensors) -> Tensors:
        outputs = self.forward(batch)
        (outputs["loss"] / self.step.micro_batches).backward()
        return outputs


class LegacyExecutable(_Registered):
    """Only the loss is traced. The compiler adds the rest from a torch optimizer, and hides its state."""

    legacy = True

    def register(self) -> None:
        self.context.registry.register(MODEL, self.step.module)
        if self.step.optimizer:
            self.optimizer = self.optimizer or torch_optimizer(self.step.optimizer, self.step.parameter_groups())
            self.context.registry.register(OPTIMIZER, self.optimizer)

    def compile_training(self, name: str) -> Program:
        keywords = {"options": {"backprop": True}, "optimizers": [self.optimizer]}
        return self.compiler.compile(self.context, self._loss, self.step.sample, name, **keywords)

    def send_rate(self) -> Tensors:
        inputs = {"mncore_grad_scale_factor": torch.tensor(1)}
        for group in range(len(self.optimizer.param_groups)):
            inputs[f"{OPTIMIZER}@{group}@mncore_learning_rate"] = torch.tensor(self.rate)
            inputs[f"{OPTIMIZER}@{group}@mncore_global_step"] = torch.tensor(self.step_number)
        return inputs

    def _loss(self, batch: Tensors) -> Tensors:
        return {"loss": self.forward(batch)["loss"]}
