"""Devices whose faults, or harmless differences, are those of language models."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner.devices.base import Device
from runner.devices.pytorch.executable import EagerExecutable

aten = torch.ops.aten


def cache_one_place_late(func, args):
    if func is aten.index_copy_.default and len(args[2]) == 1:
        return func(*args[:2], args[2] + 1, args[3])
    return None


def values_scaled_in_decoding(func, args):
    if func is aten.index_copy_.default and len(args[2]) == 1:
        return func(*args[:3], args[3] * 1.02)
    return None


def later_of_equal_experts(func, args):
    """As right as the earlier one."""
    if func is not aten.topk.default:
        return None
    indices = args[0].shape[-1] - 1 - args[0].flip(-1).sort(descending=True, stable=True).indices[..., : args[1]]
    return args[0].gather(-1, indices), indices


def earlier_of_equal_experts(func, args):
    if func is not aten.topk.default:
        return None
    indices = args[0].sort(descending=True, stable=True).indices[..., : args[1]]
    return args[0].gather(-1, indices), indices


def one_wrong_expert(func, args):
    """One token gets its worst expert in place of its second best."""
    if func is not aten.topk.default:
        return None
    indices = func(*args)[1].clone()
    indices[5, -1] = args[0][5].argmin()
    return args[0].gather(-1, indices), indices


class Replacing(TorchDispatchMode):
    def __init__(self, replace):
        super().__init__()
        self.replace = replace

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        replaced = self.replace(func, args)
        return func(*args, **kwargs or {}) if replaced is None else replaced


class Altered(Device):
    def __init__(self, settings, change, arithmetic="fp32"):
        super().__init__(settings)
        self.change, self.arithmetic = globals()[change], arithmetic

    def compile(self, step, folder):
        executable = AlteredExecutable(step)
        executable.change = self.change
        return executable


class AlteredExecutable(EagerExecutable):
    def call(self, batch, rate, randomness):
        with Replacing(self.change):
            return super().call(batch, rate, randomness)
