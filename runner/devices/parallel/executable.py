"""A program that all ranks run together. To the job it is one executable, with whole tensors."""

from __future__ import annotations

import dataclasses
import functools
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from runner.data import BatchSource
from runner.devices.base import Executable, Outcome, Span, static_batches
from runner.devices.parallel.layout import Layout
from runner.devices.parallel.messages import Message
from runner.devices.parallel.ranks import Ranks
from runner.errors import JobError
from runner.host.marks import marked_axes
from runner.origins import Origin
from runner.protocol.optimizer import Schedule
from runner.step import GRADIENT_NORM, OnDemand, State, Step, Tensors, merged

MESSAGE_BYTES = 64 << 20  # a state travels in parts, so that no process holds further copies of it


class ShardedExecutable(Executable):
    def __init__(self, ranks: Ranks, layout: Layout, step: Step, **instruments: Any) -> None:
        """Each rank derives `step` from its own copy of the job's. `instruments` are those of a check."""
        self.ranks, self.layout, self.step, self.step_number = ranks, layout, step, 0
        self.last_outputs: list[Tensors] = []  # of each rank
        self._id = id(self)
        self.ask("begin", step.sample, **_description(step))
        for part in _in_parts(step.weights()):  # another node may have made other weights
            self.ask("assign", part)
        answers = self.ask("compile", layout=dataclasses.asdict(layout), **instruments)
        self._note_compiling(answers)
        self.update_site = answers[0].fields["update_site"]
        self._first_names, self._names = step.first_names(), set(step.weights())
        self._is_custom = bool(step.optimizer and step.optimizer.is_custom)

    def copies(self) -> dict[str, list[str]]:
        """For each key of the state, those of its copies on a rank. A custom optimizer's slots come and go."""
        copies: dict[str, list[str]] = {}
        for key in self.ask("keys")[0].fields["keys"]:
            group, name, slot = _parts_of(key)
            if group == "slots" and self._is_custom:
                copies[key] = [key]
            elif (first := self._first_names.get(name, name)) in self._names:
                copies.setdefault(f"{group}/{first}{slot}", []).append(key)
        return copies

    def ask(self, order: str, tensors: Mapping[str, Tensor] | None = None, **fields: Any) -> list[Message]:
        return self.ranks.ask(order, tensors, program=self._id, **fields)

    def run(
        self, source: BatchSource, steps: int, *, schedule: Schedule | None = None, randomness: bool = True
    ) -> Iterator[Outcome]:
        schedule = schedule or self.step.schedule
        for batch in static_batches(source, steps, None if self.step.takes_any_shape else self.step.sample):
            order = {"number": self.step_number, "rate": schedule.rate(self.step_number), "randomness": randomness}
            answers = self.ask("call", batch, shows_gradients=bool(self.gradient_hook), **order)
            if self.gradient_hook:
                answers = self._after_hook(self.gradient_hook, answers[0].tensors)
            self.step_number += 1
            self._note_compiling(answers)
            self.last_outputs = [answer.tensors for answer in answers]
            yield Outcome(self._merged(self.last_outputs), max(answer.fields["seconds"] for answer in answers))

    def _after_hook(self, hook: Callable[[Tensors], None], gradients: Tensors) -> list[Message]:
        """Only what the hook has written goes back. More would hide that the ranks' gradients differ."""
        versions = {name: x._version for name, x in gradients.items()}
        try:
            hook(gradients)
        finally:
            answers = self.ask("go_on", {name: x for name, x in gradients.items() if x._version != versions[name]})
        return answers

    def _note_compiling(self, answers: Sequence[Message]) -> None:
        self.fallbacks = list(dict.fromkeys(each for answer in answers for each in answer.fields["fallbacks"]))
        self.recompiles = max(answer.fields["recompiles"] for answer in answers)

    def _merged(self, outputs: Sequence[Tensors]) -> Tensors:
        whole = merged([outputs[rank] for rank in self.layout.firsts])
        if GRADIENT_NORM in whole:
            whole[GRADIENT_NORM] = outputs[0][GRADIENT_NORM]
        if not self.layout.joins_rows:
            return whole
        order = (self.layout.count, self.step.micro_batches, -1)  # the batch goes through the shares in each turn
        return {
            key: x.unflatten(0, order).transpose(0, 1).flatten(0, 2) if x.ndim and key != "loss" else x
            for key, x in whole.items()
        }

    def last_output_types(self) -> dict[str, torch.dtype] | None:
        return {key: x.dtype for key, x in self.last_outputs[0].items()} if self.last_outputs else None

    def read_state(self) -> State:
        return self.live_state().copy()

    def live_state(self) -> State:
        return self.state_of(0, {key: copies[0] for key, copies in self.copies().items()})

    def state_of(self, rank: int, copies: Mapping[str, str]) -> State:
        """What one rank holds. `copies` says which copy to read for each key."""

        def read(keys: Sequence[str]) -> Tensors:
            return self.ask("read", keys=keys, rank=rank)[rank].tensors

        read_all = functools.lru_cache(1)(lambda: read(list(copies.values())))
        is_large = self.step.is_large

        def tensors(group: str) -> Mapping[str, Tensor]:
            keys = {key.partition("/")[2]: copy for key, copy in copies.items() if key.startswith(f"{group}/")}
            return OnDemand(keys, lambda name: (read([keys[name]]) if is_large else read_all())[keys[name]])

        return State(tensors("weights"), tensors("slots"), self.step_number)

    def write_state(self, state: State) -> None:
        self.step_number = state.step
        copies = self.copies()
        for part in _in_parts(state.weights):
            self.ask(
                "write", {copy: x for name, x in part.items() for copy in copies[f"weights/{name}"]}, number=state.step
            )
        for part in (
            [dict(state.slots)] if self._is_custom else _in_parts(state.slots)
        ):  # a custom one takes all at once
            keys = {name: copies.get(f"slots/{name}", [f"slots/{name}"]) for name in part}
            self.ask("write", {copy: x for name, x in part.items() for copy in keys[name]}, number=state.step)

    def profile(self, source: BatchSource, steps: int, folder: Path) -> list[Span]:
        answers = self.ask("profile", next(iter(source.open())), steps=steps, folder=str(folder))
        return [Span(**{**each, "origin": Origin(**each["origin"])}) for each in answers[0].fields["spans"]]

    def close(self) -> None:
        with suppress(JobError):  # the ranks may be gone, and the job knows why
            self.ask("close")


def _description(step: Step) -> dict[str, Any]:
    """How a step may differ from the job's own."""
    assert step.optimizer
    names = ("seed", "micro_batches", "replicas", "is_deterministic", "takes_any_shape", "is_reading")
    fields = {name: getattr(step, name) for name in names}
    # A message loses a tensor's marks.
    fields["varied_axes"] = {key: [*marked_axes(x), *step.varied_axes.get(key, ())] for key, x in step.sample.items()}
    optimizer = dataclasses.replace(step.optimizer, factory=None, args=None)  # each rank has the job's own
    return {**fields, "optimizer": dataclasses.asdict(optimizer), "schedule": dataclasses.asdict(step.schedule)}


def _parts_of(key: str) -> tuple[str, str, str]:
    group, _, rest = key.partition("/")
    name, colon, slot = rest.partition(":")
    return group, name, colon + slot


def _in_parts(tensors: Mapping[str, Tensor]) -> Iterator[Tensors]:
    part, size = {}, 0
    for name, x in tensors.items():
        part[name], size = x, size + x.numel() * x.element_size()
        if size > MESSAGE_BYTES:
            yield part
            part, size = {}, 0
    yield part
