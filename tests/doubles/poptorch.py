"""A strict double of Graphcore's PopTorch 3.4. It is no evidence about the real one.

It computes on a copy of the model, which stands for the IPU's memory, and raises Error at whatever the SDK's source
forbids. Two things are guesses: the order of the replicas' rows, and that the host sees the first replica's buffers.
POPTORCH_DOUBLE_IPUS is the number of IPUs (2), and POPTORCH_DOUBLE_VERSION the release.
It runs on Python 3.8 and torch 2.0.1 too.
"""

from __future__ import annotations

import copy
import enum
import json
import os
import pickle
import types
from pathlib import Path

import torch

__version__ = os.environ.get("POPTORCH_DOUBLE_VERSION", "3.4.0")
IPUS = int(os.environ.get("POPTORCH_DOUBLE_IPUS", "2"))
IPUS_BY_ID = {**dict.fromkeys(range(IPUS), 1), IPUS: IPUS}  # the last id stands for all of them together

OutputMode = enum.Enum("OutputMode", "All Final", module=__name__)
_losses, _attached = [], []


class Error(Exception):
    pass


def require(condition, rule, kind=Error):
    if not condition:
        raise kind(rule)


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus <= IPUS


def ipuHardwareVersion():
    require(IPUS, "there is no IPU", AssertionError)
    return 2


def identity_loss(x, reduction):
    _losses.append({"sum": torch.sum, "mean": torch.mean, "none": torch.clone}[reduction](x))
    return _losses[-1]


class _Settings:
    """Each name in `defaults` is a method that sets it."""

    def __init__(self, **defaults):
        self.values, self.frozen = defaults, False

    def __getattr__(self, name):
        if name not in vars(self).get("values", ()):
            raise AttributeError(name)

        def setter(value):
            require(not self.frozen, "options are frozen once a model is wrapped with them", AttributeError)
            self.values[name] = value

        return setter


class Options(_Settings):
    def __init__(self):
        unset = "useIpuModel useIpuId offline outputMode randomSeed enableProfiling showCompilationProgressBar"
        super().__init__(deviceIterations=1, replicationFactor=1, broadcastBuffers=True, **dict.fromkeys(unset.split()))
        self.Training = _Settings(gradientAccumulation=1)
        self.Precision = _Settings(enableStochasticRounding=False)

    def useOfflineIpuTarget(self, ipu_version=2):
        require(ipu_version in (1, 2, 21), "there is no such IPU")
        self.offline(ipu_version)


class _Sgd(torch.optim.SGD):
    def __init__(self, params, lr, momentum=0, weight_decay=0, use_combined_accum=None, max_grad_norm=None):
        require(not momentum or use_combined_accum is not None, "with momentum, choose use_combined_accum")
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay)
        self.defaults["max_grad_norm"] = max_grad_norm


class _AdamW(torch.optim.AdamW):
    def __init__(self, params, lr, betas, eps, weight_decay, bias_correction=True, max_grad_norm=None):
        require(bias_correction, "the double always corrects the bias")
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        self.defaults["max_grad_norm"] = max_grad_norm


optim = types.SimpleNamespace(SGD=_Sgd, AdamW=_AdamW)


def trainingModel(model, options=None, optimizer=None):
    require(isinstance(optimizer, (_Sgd, _AdamW)), "this double takes poptorch.optim's optimizers")
    return PoplarExecutor(model, options or Options(), optimizer)


def inferenceModel(model, options=None):
    return PoplarExecutor(model, options or Options(), None)


def load(filename, edit_opts_fn=None):
    stored = _read(filename, AssertionError)
    require(stored["model"], "the file was exported without its model", AssertionError)
    model, optimizer = pickle.loads(stored["model"])
    options = stored["options"]
    options.frozen, options.values["offline"] = False, None
    if edit_opts_fn:
        edit_opts_fn(options)
    executor = PoplarExecutor(model, options, optimizer)
    executor.loadExecutable(filename)
    return executor


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        self.model, self._options, self._optimizer, self._program = model, options, optimizer, None
        self._set = {**options.values, **options.Training.values, **options.Precision.values}
        options.frozen = options.Training.frozen = options.Precision.frozen = True
        require(model.training == bool(optimizer), "set train() or eval() before wrapping")
        require(optimizer or self._set["gradientAccumulation"] == 1, "inference does not accumulate")
        require(not (self._set["useIpuModel"] and self._set["offline"]), "the simulator is no offline target")
        require(not self._set["useIpuModel"] or self._set["replicationFactor"] == 1, "the simulator cannot replicate")
        require(bin(self._set["replicationFactor"]).count("1") == 1, "PopTorch must reserve a power of 2")

    def compile(self, inputs):
        self._start(self._describe(inputs))
        if folder := os.environ.get("POPTORCH_DOUBLE_LOG"):
            with Path(folder).open("a") as log:
                print(json.dumps(self._set, default=str), file=log)

    def loadExecutable(self, filename):
        program = _read(filename, Error)["program"]
        require(program == {**program, **self._describe(None)}, "the executable is of another model or other options")
        self._start(program)

    def save(self, filename, export_model=True):
        require(self.isCompiled(), "compile before saving")
        require(not self._set["useIpuModel"], "Executables for device type IpuModel cannot be saved")
        model = pickle.dumps((self.model, self._optimizer)) if export_model else None
        stored = {"version": __version__, "program": self._program, "options": self._options, "model": model}
        Path(filename).write_bytes(pickle.dumps(stored))

    def __call__(self, inputs):
        require(not self._set["offline"], "a model for an offline target cannot run", AssertionError)
        require(self.isAttachedToDevice(), "attach before running")
        require(self._describe(inputs) == self._program, "shapes and types are fixed at compile time")
        iterations, replicas, rounds = self._counts()
        parts, outputs = iter(zip(*(x.chunk(iterations * rounds * replicas) for x in inputs))), []
        for _ in range(iterations):
            outputs += [self._pass(next(parts), replica) for _ in range(rounds) for replica in range(replicas)]
            if self._optimizer:
                if limit := self._optimizer.defaults["max_grad_norm"]:
                    torch.nn.utils.clip_grad_norm_(self._memory.parameters(), limit)
                self._update.step()
                self._update.zero_grad()
        final = self._set["outputMode"] is OutputMode.Final or (self._optimizer and not self._set["outputMode"])
        return {key: torch.cat([each[key] for each in outputs[-1 if final else 0 :]]) for key in outputs[0]}

    def setOptimizer(self, optimizer):
        require(type(optimizer) is type(self._update), "the optimizer's kind is compiled in")
        for given, own in zip(optimizer.param_groups, self._update.param_groups):
            constants = [key for key in ("momentum", "betas", "eps", "weight_decay") if key in own]
            require(all(given[key] == own[key] for key in constants), "only the rate may change")
            own["lr"] = given["lr"]

    def copyWeightsToHost(self):
        require(self.isAttachedToDevice(), "compile and attach first")
        _copy(self._memory, self.model)

    def copyWeightsToDevice(self):
        require(self.isAttachedToDevice(), "compile and attach first")
        _copy(self.model, self._memory)

    def isCompiled(self):
        return self._program is not None

    def isAttachedToDevice(self):
        return self in _attached

    def attachToDevice(self):
        require(self.isCompiled() and not self._set["offline"] and self not in _attached, "it cannot attach")
        if not self._set["useIpuModel"]:
            wanted, ipu_id = self._set["replicationFactor"], self._set["useIpuId"]
            require(ipu_id is None or IPUS_BY_ID.get(ipu_id) == wanted, f"device {ipu_id} is not of {wanted} IPUs")
            others = [other._set for other in _attached if not other._set["useIpuModel"]]
            require(wanted + sum(other["replicationFactor"] for other in others) <= IPUS, "the IPUs are busy")
            require(ipu_id is None or all(other["useIpuId"] != ipu_id for other in others), "that IPU is busy")
        _attached.append(self)
        self.copyWeightsToDevice()

    def detachFromDevice(self):
        require(self.isAttachedToDevice(), "it is not attached")
        if self._optimizer:
            self.copyWeightsToHost()
        _attached.remove(self)

    def destroy(self):
        if self.isAttachedToDevice():
            self.detachFromDevice()
        if self._set["enableProfiling"] and self._program:  # the SDK's tests find it only after the executor's end
            Path(self._set["enableProfiling"]).mkdir(exist_ok=True)
            Path(self._set["enableProfiling"], "profile.pop").write_text("a double's")
        self._program = None

    def _start(self, program):
        require(not self.isCompiled(), "it is compiled already")
        self._program, (self._memory, self._update) = program, copy.deepcopy((self.model, self._optimizer))
        self._random = torch.Generator().manual_seed(self._set["randomSeed"] or 0).get_state()
        if not self._set["offline"]:
            self.attachToDevice()

    def _counts(self):
        return [self._set[name] for name in ("deviceIterations", "replicationFactor", "gradientAccumulation")]

    def _describe(self, inputs):
        weights = {name: list(x.shape) for name, x in self.model.state_dict().items()}
        program = {"weights": weights, "counts": self._counts(), "optimizer": type(self._optimizer).__name__}
        if inputs is not None:
            parts = self._counts()[0] * self._counts()[1] * self._counts()[2]
            require(all(x.ndim and len(x) % parts == 0 for x in inputs), f"each input's rows must divide by {parts}")
            program["inputs"] = [(x.shape, x.dtype) for x in inputs]
        return program

    def _pass(self, inputs, replica):
        """Integer buffers are constants."""
        buffers = [(buffer, buffer.clone()) for buffer in self._memory.buffers()]
        _losses.clear()
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(bool(self._optimizer)):
            torch.set_rng_state(self._random)
            outputs = self._memory(tuple(x.clone() for x in inputs))
            self._random = torch.get_rng_state()
        if self._optimizer:
            require(len(_losses) == 1, "the model must mark one loss inside forward")
            (_losses[0] / (self._counts()[1] * self._counts()[2])).backward()
        for buffer, kept in buffers:
            is_updated = buffer.is_floating_point() and not torch.equal(buffer, kept)
            require(not (is_updated and replica and self._set["broadcastBuffers"]), "buffers cannot be broadcast")
            if replica or not buffer.is_floating_point():
                buffer.data = kept
        return {key: tensor.detach().clone() for key, tensor in outputs.items()}


def _read(filename, error):
    stored = pickle.loads(Path(filename).read_bytes())
    require(stored["version"] == __version__, "the file is of another version of PopTorch", error)
    return stored


def _copy(source, target):
    for ours, theirs in zip([*source.parameters(), *source.buffers()], [*target.parameters(), *target.buffers()]):
        if ours.is_floating_point():
            theirs.data = ours.detach().clone()
