"""ONNX Runtime with a fault planted in the module of one name, wherever a step holds that module."""

import torch

from runner.devices.onnxruntime import OnnxRuntime

FACTOR = 1.5
PHASES = {"forward": "forward", "backward": "backward", "update": "update", "export": "forward"}


class Planted(OnnxRuntime):
    features = OnnxRuntime.features - {"executables"}

    def __init__(self, settings, module=None, fault=None):
        super().__init__(settings)
        self.module, self.fault = module, fault

    def compile(self, step, folder):
        modules = dict(step.model.named_modules())
        target = modules.get(self.module) if self.fault else None
        if target is not None and self.fault in HOOKS:
            target.register_forward_hook(lambda module, inputs, y: HOOKS[self.fault](y))
        if target is not None and self.fault == "fusion" and len(list(target.children())) > 1:
            target.register_forward_hook(lambda module, inputs, y: y * FACTOR)
        executable = super().compile(step, folder)
        if target is not None and self.fault == "update" and step.training:
            overshoot(executable, [name for name, _ in target.named_parameters(self.module)])
        return executable


HOOKS = {
    "forward": lambda y: y * FACTOR,
    "backward": lambda y: y + (FACTOR - 1) * (y - y.detach()),
    "export": lambda y: y + 0 * torch.lgamma(y.detach().abs() + 1),
}


def overshoot(executable, names):
    call = executable.call

    def wrong_call(*arguments):
        before = {name: executable._state[name].copy() for name in names}
        outputs = call(*arguments)
        for name, old in before.items():
            executable._state[name][...] = old + FACTOR * (executable._state[name] - old)
        return outputs

    executable.call = wrong_call
