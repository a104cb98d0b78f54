"""Greedy generation from one batch of prompts, on the device or on the reference."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from runner.data import BatchSource
from runner.devices.base import Executable
from runner.step import State, Tensors
from runner.tasks.generation import Generation, cache_of


@dataclass
class Run:
    prompts: Tensors
    prefilled: Tensors  # the outputs of prefill
    logits: list[Tensor]  # for each new token
    fed: list[Tensors] = field(default_factory=list)  # the batch of each decoding step
    seconds: list[float] = field(default_factory=list)  # of each decoding step

    @property
    def tokens(self) -> Tensor:
        return torch.stack([each.argmax(1) for each in self.logits], 1)


def run_once(executable: Executable, batch: Tensors) -> tuple[Tensors, float]:
    [outcome] = executable.run(BatchSource.repeating(batch), 1, randomness=False)
    return outcome.outputs, outcome.seconds


def greedy(task: Generation, prompts: Tensors, prefill: Executable, decode: Executable, new_tokens: int) -> Run:
    prefilled, _ = run_once(prefill, prompts)
    decode.write_state(State(cache_of(prefilled)))
    run = Run(prompts, prefilled, [prefilled["logits"]])
    for number in range(1, new_tokens):
        run.fed.append(task.decode_batch(prompts, run.logits[-1].argmax(1), number))
        outputs, seconds = run_once(decode, run.fed[-1])
        run.logits.append(outputs["logits"])
        run.seconds.append(seconds)
    return run
