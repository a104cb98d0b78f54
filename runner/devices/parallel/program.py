"""One rank's part of a program. Each public method answers the order of its name."""

from __future__ import annotations

import dataclasses
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Callable, Sequence

from runner.data import BatchSource
from runner.devices.deterministic import switched_off
from runner.devices.parallel.layout import Layout
from runner.devices.parallel.messages import Message
from runner.devices.parallel.rank_step import RankStep
from runner.devices.pytorch import Torch
from runner.devices.pytorch.backends import give_own_frames
from runner.host import shards
from runner.protocol.optimizer import Schedule
from runner.step import Step, Tensors, assign, joined
from runner.storage.checkpoint import flat_tensors, state_from
from runner.storage.weights import fingerprint

Ask = Callable[[Message], Message]  # answers the present order, and returns the job's next one


class RankProgram:
    """A tensor's key is as in a checkpoint. If the plan has parted a tied weight, each copy has a key."""

    def __init__(self, whole: Step, own: RankStep, layout: Layout, rank: int, ask: Ask) -> None:
        """`whole` is the step of all ranks together."""
        self._ask = ask
        self._whole, self._layout, self._rank = whole, layout, rank
        parts = layout.parts(whole, whole.sample, layout.shares[rank])
        sizes: dict[str, Any] = {"micro_batches": len(parts), "replicas": 1, "numbers": list(parts)}
        self.step = dataclasses.replace(own, sample=self._own_rows(whole.sample), **sizes)

    def compile(self, device: Torch, folder: Path) -> Message:
        if device.compiler:
            give_own_frames(self.step.module)
        self.executable = device.compile(self.step, folder)
        self._has_switch = device.is_eager
        return Message({**self._compiling(), "update_site": self.executable.update_site}, {})

    def call(
        self, batch: Tensors, number: int, rate: float, randomness: bool, shows_gradients: bool = False
    ) -> Message:
        self.executable.gradient_hook = self._show if shows_gradients else None
        self.executable.step_number, source = number, BatchSource.repeating(self._own_rows(batch))
        with switched_off(self.step.module) if self._has_switch and not randomness else nullcontext():
            [outcome] = self.executable.run(source, 1, schedule=Schedule(rate), randomness=randomness)
        return Message({**self._compiling(), "seconds": outcome.seconds}, outcome.outputs)

    def _show(self, gradients: Tensors) -> None:
        """The job sees the first rank's, and may return others."""
        whole = {name: shards.whole(x) for name, x in gradients.items()}
        fields, written = self._ask(Message({}, whole if self._rank == 0 else {}))
        assert fields["order"] == "go_on"
        assign(gradients, {name: x for name, x in written.items() if name in gradients})

    def keys(self, _: Tensors) -> Message:
        return Message({"keys": list(self._tensors())}, {})

    def read(self, _: Tensors, keys: Sequence[str], rank: int) -> Message:
        """All ranks gather, and `rank` answers."""
        own = self._tensors()
        tensors = {key: shards.whole(own[key]) for key in keys}
        return Message({}, tensors if rank == self._rank else {})

    def fingerprints(self, _: Tensors) -> Message:
        return Message({key: fingerprint({"": shards.whole(x).cpu()}) for key, x in self._tensors().items()}, {})

    def write(self, tensors: Tensors, number: int) -> Message:
        self.executable.write_state(state_from(tensors, number))
        return Message({}, {})

    def profile(self, batch: Tensors, steps: int, folder: str) -> Message:
        """Only the first rank's operators are reported, but all must take the steps in the same way."""
        spans = self.executable.profile(BatchSource.repeating(self._own_rows(batch)), steps, Path(folder))
        return Message({"spans": [dataclasses.asdict(each) for each in spans] if self._rank == 0 else []}, {})

    def _compiling(self) -> dict[str, Any]:
        return {"fallbacks": list(self.executable.fallbacks), "recompiles": self.executable.recompiles}

    def _own_rows(self, batch: Tensors) -> Tensors:
        return joined(list(self._layout.parts(self._whole, batch, self._layout.shares[self._rank]).values()))

    def _tensors(self) -> Tensors:
        return flat_tensors(self.executable.live_state())
