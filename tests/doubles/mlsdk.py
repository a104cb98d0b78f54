"""A strict double of PFN's MLSDK. It is no evidence about the real one.

It traces the function once, so Python numbers and branches freeze as in a compiler, and replays the trace on copies
of the registered tensors. What PFN's examples or manual forbid raises MisuseError. Rules that they only suggest go
through `guess`. MLSDK_DOUBLE_VERSION chooses the generation: early, 0.4, 0.6 or 0.9.

MLSDK_DOUBLE_LACKS lists things that no example does, and that the double then does not support: late_scheduler,
integer_buffers, sending_slots, returning, invalidating_others.
"""

import contextlib
import json
import os
import re
import types
from pathlib import Path

import torch
from arithmetic import BlockFloatingPoint
from torch.fx.experimental.proxy_tensor import make_fx

VERSION = os.environ.get("MLSDK_DOUBLE_VERSION", "0.9")
LEGACY = os.environ.get("MNCORE_USE_LEGACY_ONNX_EXPORTER") == "1"
LACKS = os.environ.get("MLSDK_DOUBLE_LACKS", "").split()
BOARDS = 2
BLOCKS = {"mixed": (16, 9), "float": (8, 16)}  # by float_dtype: values in a block, bits of the largest

storage = types.SimpleNamespace(path=Path)
_names, _calls = {}, []


class MisuseError(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise MisuseError(rule)


guess = require


def set_tensor_name(tensor, name):
    _names[tensor] = name


def set_tensor_name_in_module(module, name):
    for path, tensor in [*module.named_parameters(), *module.named_buffers()]:
        _names[tensor] = f"{name}@{path}"


def set_buffer_name_in_optimizer(optimizer, name):
    for number, tensor in enumerate(optimizer.tensors()):
        _names[tensor] = f"{name}@{number}"


class MNDevice:
    def __init__(self, device_name):
        boards = "|".join([*map(str, range(BOARDS)), *["auto"] * (VERSION != "early")])
        require(re.fullmatch(f"mncore2:({boards})|emu2|pfvm:cpu", device_name), f"there is no device {device_name}")
        self.name = device_name


class TensorProxy:
    def __init__(self, tensor):
        self._tensor = tensor

    def cpu(self):
        return self._tensor.detach().clone()

    def load_from(self, source, clone=False):
        self._tensor.copy_(source)


class Context:
    current = None
    _was_current = False

    def __init__(self, device):
        self._device, self._memory, self._torch_optimizers = device, {}, {}
        self.registry = types.SimpleNamespace(register=self._register_whole)

    @staticmethod
    def switch_context(context):
        guess(context is Context.current or not (context._was_current and "returning" in LACKS), "it has been left")
        Context.current, context._was_current = context, True

    def register_param(self, parameter):
        require(isinstance(parameter, torch.nn.Parameter), "register_param takes a parameter")
        self._register(parameter)

    def register_buffer(self, buffer):
        guess(buffer.is_contiguous() and 0 not in buffer.stride(), "fx2onnx fails on a buffer that is a view")
        self._register(buffer)

    def register_optimizer_buffers(self, optimizer):
        optimizer.is_registered = True
        for tensor in optimizer.tensors():
            self._register(tensor)

    def get_registered_value_proxy(self, tensor):
        is_slot = _names[tensor].startswith("optimizer") and tensor.ndim
        guess(not (is_slot and "sending_slots" in LACKS), "an optimizer's buffer has no proxy")
        return TensorProxy(self._memory[tensor])

    def synchronize(self):
        for tensor, value in self._memory.items():
            if tensor.is_floating_point() or "integer_buffers" not in LACKS:
                tensor.data.copy_(value)

    def _register(self, tensor):
        guess(Context.current is self, "switch to the context before registering")
        require(tensor in _names, "name a tensor before registering it")
        require(_names[tensor] not in map(_names.get, self._memory), f"{_names[tensor]} is registered twice")
        self._memory[tensor] = tensor.detach().clone()

    def _register_whole(self, name, owner):
        if isinstance(owner, torch.nn.Module):
            set_tensor_name_in_module(owner, name)
            for tensor in [*owner.parameters(), *owner.buffers()]:
                self._register(tensor)
        else:
            require(LEGACY and not isinstance(owner, MNCoreOptimizer), "this style is for the legacy exporter")
            self._torch_optimizers[owner] = name

    @contextlib.contextmanager
    def _on(self, memory):
        host = {tensor: tensor.data for tensor in memory}
        for tensor, value in memory.items():
            tensor.data = value
        try:
            yield
        finally:
            for tensor, value in host.items():
                tensor.data = value

    def _compile(
        self, function, inputs, folder, *, options, optimizers=(), num_compiler_threads=None, export_kwargs=None
    ):
        guess(not folder.exists(), "each function needs a fresh folder")
        require(isinstance(options.get("option_json", ""), str), "option_json is a str")
        require(bool(optimizers) == bool(options.get("backprop")), "backprop and optimizers go together")
        require(all(optimizer in self._torch_optimizers for optimizer in optimizers), "register the optimizer")
        parameters = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]

        keys = []

        def traced(tensors):
            outputs = function(dict(zip(inputs, tensors)))
            keys.extend(outputs)
            guess(not outputs.keys() & inputs.keys(), "outputs need other keys than inputs")
            if optimizers:
                require(list(outputs) == ["loss"], "under the legacy exporter a training function returns its loss")
            return [*outputs.values(), *(torch.autograd.grad(outputs["loss"], parameters) if optimizers else ())]

        with self._on({tensor: value.clone() for tensor, value in self._memory.items()}):
            graph = make_fx(traced)(list(inputs.values()))
        graph.graph.set_codegen(torch.fx.graph.CodeGen())
        graph.recompile()
        tensors = {**dict(graph.named_parameters()), **dict(graph.named_buffers())}
        for tensor in tensors.values():
            guess(tensor in self._memory, f"register every tensor before compiling: {_names.get(tensor)}")
        folder.mkdir(parents=True)
        report = {"device": self._device.name, "options": options, "threads": num_compiler_threads, "legacy": LEGACY}
        report["export_kwargs"] = export_kwargs
        (folder / "report.json").write_text(json.dumps(report))
        blocks = None if self._device.name.startswith("pfvm") else BLOCKS[options.get("float_dtype", "mixed")]
        program = {"code": graph.code, "outputs": keys, "blocks": blocks, "version": VERSION}
        program["inputs"] = {key: str((x.shape, x.dtype)) for key, x in inputs.items()}
        program["tensors"] = {attribute: _names[tensor] for attribute, tensor in tensors.items()}
        program["optimizers"] = [self._torch_optimizers[optimizer] for optimizer in optimizers]
        (folder / "model.app").write_text(json.dumps(program))
        return self._load(folder)

    def _load(self, folder):
        guess(Context.current is self, "switch to the context before loading")
        program = json.loads((folder / "model.app").read_text())
        guess(program["version"] == VERSION, "the program is of another SDK")
        registered = {_names[tensor]: tensor for tensor in self._memory}
        require(registered.keys() >= set(program["tensors"].values()), "name and register the tensors as for compiling")
        tensors = {attribute: registered[name] for attribute, name in program["tensors"].items()}
        by_name = {name: optimizer for optimizer, name in self._torch_optimizers.items()}
        updates = [_AddedUpdate(by_name[name], name) for name in program["optimizers"]]
        return _CompiledFunction(self, program, tensors, updates)

    if VERSION == "early":

        def compile(self, function, inputs, codegen_base_dir, name, **keywords):
            return self._compile(function, inputs, codegen_base_dir / name, **keywords)

    else:

        def compile(self, function, inputs, codegen_dir, **keywords):
            return self._compile(function, inputs, codegen_dir, **keywords)

        load_codegen_dir = _load

        def invalidate(self):
            guess(Context.current is self or "invalidating_others" not in LACKS, "it is not current")
            self._memory = None


class _CompiledFunction:
    def __init__(self, context, program, tensors, updates):
        self._context, self._updates, self._tensors = context, updates, types.SimpleNamespace(**tensors)
        self._sample, self._outputs, self._blocks = program["inputs"], program["outputs"], program["blocks"]
        self._code = {"torch": torch, "device": torch.device, "inf": torch.inf}
        exec(program["code"], self._code)

    def __call__(self, inputs):
        guess(Context.current is self._context, "switch to a function's context before calling it")
        further = {key for update in self._updates for key in update.inputs}
        require(inputs.keys() == self._sample.keys() | further, f"the inputs must be {[*self._sample, *further]}")
        for key, sample in self._sample.items():
            require(str((inputs[key].shape, inputs[key].dtype)) == sample, "shapes are static")
        with self._context._on(self._context._memory), torch.no_grad():
            with BlockFloatingPoint(*self._blocks) if self._blocks else contextlib.nullcontext():
                results = iter(self._code["forward"](self._tensors, *(inputs[key] for key in self._sample)))
            outputs = {key: TensorProxy(next(results)) for key in self._outputs}
            for update in self._updates:
                update(results, inputs)
        _calls.append(self)
        return outputs


class _AddedUpdate:
    """What the legacy compiler makes of torch.optim.SGD. Its momentum stays out of the host's reach."""

    def __init__(self, optimizer, name):
        require(type(optimizer) is torch.optim.SGD, "the legacy exporter takes torch.optim.SGD")
        self._groups, self._name, self._velocity = [dict(group) for group in optimizer.param_groups], name, {}
        scalars = [f"{name}@{n}@mncore_{x}" for n in range(len(self._groups)) for x in ("learning_rate", "global_step")]
        self.inputs = [*scalars, "mncore_grad_scale_factor"] if VERSION in ("0.6", "0.9") else []

    def __call__(self, gradients, inputs):
        scale = inputs.get("mncore_grad_scale_factor", torch.tensor(1))
        guess(scale.dtype == torch.int64, "PFN passes the scale as an integer")
        for number, group in enumerate(self._groups):
            for p in group["params"]:
                gradient = next(gradients) * scale + group["weight_decay"] * p
                self._velocity[p] = group["momentum"] * self._velocity.get(p, 0) + gradient
                p -= inputs.get(f"{self._name}@{number}@mncore_learning_rate", group["lr"]) * self._velocity[p]


class MNCoreOptimizer(torch.optim.Optimizer):
    """The rate in `param_groups` is read once. From then on only MNCoreLRScheduler changes the device's."""

    def __init__(self, params, slots, **defaults):
        require(not LEGACY, "the legacy exporter takes torch's optimizers")
        super().__init__(params, defaults)
        self.rate = torch.tensor(float(defaults["lr"]))
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p] = {slot: torch.zeros(() if slot == "step" else p.shape) for slot in slots}

    def tensors(self):
        return [self.rate, *(tensor for slots in self.state.values() for tensor in slots.values())]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.update(p, self.state[p], group, group["lr"] if VERSION == "early" else self.rate)


class _Sgd(MNCoreOptimizer):
    def __init__(self, params, lr, momentum=0.0, dampening=0.0, weight_decay=0.0):
        options = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, ["momentum_buffer"], lr=lr, **options)

    def update(self, p, state, group, rate):
        gradient = (p.grad + group["weight_decay"] * p) * (1 - group["dampening"])
        p.sub_(rate * state["momentum_buffer"].mul_(group["momentum"]).add_(gradient))


class _AdamW(MNCoreOptimizer):
    def __init__(self, params, *, lr, betas, eps, weight_decay):
        super().__init__(
            params, ["exp_avg", "exp_avg_sq", "step"], lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
        )

    def update(self, p, state, group, rate):
        (beta1, beta2), count = group["betas"], state["step"].add_(1)
        first = state["exp_avg"].lerp_(p.grad, 1 - beta1) / (1 - beta1**count)
        second = state["exp_avg_sq"].lerp_(p.grad**2, 1 - beta2) / (1 - beta2**count)
        p.sub_(rate * (first / (second.sqrt() + group["eps"]) + group["weight_decay"] * p))


if VERSION == "early":

    def MNCoreMomentumSGD(params, learning_rate, norm_coefficient, alpha, beta, /):
        return _Sgd(params, learning_rate, alpha, 1 - beta, norm_coefficient)

    def MNCoreAdamW(params, *, learning_rate, beta1, beta2, eps, weight_decay):
        return _AdamW(params, lr=learning_rate, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay)

else:
    MNCoreSGD, MNCoreAdamW = _Sgd, _AdamW

    @contextlib.contextmanager
    def trace_scope(filename):
        _calls.clear()
        yield
        Path(filename).write_text(f"{len(_calls)} calls")

    class MNCoreLRScheduler:
        def __init__(self, scheduler, context):
            self._scheduler, self._context = scheduler, context
            self._is_late = "late_scheduler" in LACKS and hasattr(scheduler.optimizer, "is_registered")

        def step(self):
            self._scheduler.step()
            if self._is_late:
                return
            rate = self._context.get_registered_value_proxy(self._scheduler.optimizer.rate)
            rate.load_from(torch.tensor(self._scheduler.get_last_lr()[0]), clone=True)
