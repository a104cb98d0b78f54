"""Eager PyTorch with the faults that a decoding program can have. Its prefill is right."""

import torch

from runner.devices.pytorch import Torch
from runner.devices.pytorch.executable import AUTOCAST, EagerExecutable
from runner.step import State, snapshot
from runner.tasks.generation import cache_of
from tests.plugins.language import Replacing


class ForgetsItsWrites(EagerExecutable):
    def call(self, batch, rate, randomness):
        before = snapshot(cache_of(self.step.weights()))
        outputs = super().call(batch, rate, randomness)
        super().write_state(State(before))
        return outputs


class CommitsOnlyWhenRead(EagerExecutable):
    committed = State({})

    def call(self, batch, rate, randomness):
        super().write_state(self.committed)
        return super().call(batch, rate, randomness)

    def write_state(self, state):
        super().write_state(state)
        self.committed = state

    def live_state(self):
        self.committed = self.read_state()
        return self.committed


class AttendsBeforeItWrites(EagerExecutable):
    """The cache gets its new keys and values, but only after the step."""

    def call(self, batch, rate, randomness):
        writes = []

        def postpone(func, args):
            if func is not torch.ops.aten.index_copy_.default:
                return None
            writes.append(args)
            return args[0]

        with Replacing(postpone):
            outputs = super().call(batch, rate, randomness)
        for arguments in writes:
            torch.Tensor.index_copy_(*arguments)
        return outputs


class PositionOneTooLow(EagerExecutable):
    def call(self, batch, rate, randomness):
        return super().call({**batch, "position_ids": batch["position_ids"] - 1}, rate, randomness)


class _Frozen(EagerExecutable):
    """An input has become a constant, with the sample's value. So the first step is right."""

    def call(self, batch, rate, randomness):
        return super().call({**batch, self.key: self.step.sample[self.key]}, rate, randomness)


class FrozenPosition(_Frozen):
    key = "position_ids"


class FrozenCachePosition(_Frozen):
    key = "cache_position"


class FrozenMask(_Frozen):
    key = "attention_mask"


class WrongDecoding(Torch):
    def __init__(self, settings, fault, **keys):
        super().__init__(settings, **keys)
        self.fault = globals()[fault]

    def compile(self, step, folder):
        kind = self.fault if "cache_position" in step.sample else EagerExecutable
        return kind(step, self.place, AUTOCAST.get(self.arithmetic))
