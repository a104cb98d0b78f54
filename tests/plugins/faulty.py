"""Devices that are wrong on purpose. Each fault is one that a compiler could have."""

import dataclasses
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from runner.devices.base import Device, Executable
from runner.devices.pytorch.executable import EagerExecutable
from runner.step import State

CALLS = itertools.count()


class Faulty(Device):
    def __init__(self, settings, fault=None, tensor=None, factor=1.1, readable="all"):
        super().__init__(settings)
        self.fault, self.tensor, self.factor, self.readable = fault, tensor, factor, readable
        self.arithmetic = self.choose_precision("fp32", "bf16", "fp16")

    def compile(self, step, folder):
        note_surroundings(folder)
        if self.fault in TROUBLE:
            TROUBLE[self.fault]()
        if self.fault == "momentum_dropped":
            step = dataclasses.replace(step, optimizer=dataclasses.replace(step.optimizer, momentum=1e-12))
        if self.fault == "gradient":
            step.weights()[self.tensor].register_hook(lambda gradient: gradient * self.factor)
        return FaultyExecutable(step, self)


class FaultyExecutable(EagerExecutable):
    def __init__(self, step, device):
        super().__init__(step, arithmetic=device.arithmetic)
        self.device = device

    def call(self, batch, rate, randomness):
        fault, weights = self.device.fault, self.step.weights()
        held = {
            name: x.detach().clone() for name, x in weights.items() if fault == "held" and self.device.tensor in name
        }
        wrong_rate = fault == "rate" or (fault == "drift" and 3 <= self.step_number < 100)
        outputs = super().call(batch, rate * (self.device.factor if wrong_rate else 1), randomness)
        if fault == "slow_while_told" and 10 < self.step_number < 900 and Path("slow").exists():
            Path("training").touch()
            time.sleep(0.2)
        if fault == "race":
            outputs["logits"][0, next(CALLS) % 2] += 1e-2 * self.device.factor
        for name, value in held.items():
            weights[name].data.copy_(value)
        if fault == "swapped":
            outputs["logits"][[0, 1]] = outputs["logits"][[1, 0]]
        if fault == "nan_output":
            outputs["logits"][-1, -1] = torch.nan
        if fault == "nan_weight":
            weights[self.device.tensor].data.view(-1)[0] = torch.nan
        if fault == "output_lost":
            del outputs[self.device.tensor]
        return outputs

    live_state = Executable.live_state  # as in a plug-in, which has only `read_state`

    def read_state(self):
        state = super().read_state()
        return {"all": state, "weights": State(state.weights, step=state.step)}[self.device.readable]


def note_surroundings(folder):
    """What a test wants to know of the worker. On request it leaves traces for a later job to find."""
    seen = {"pid": os.getpid(), "parent": os.getppid(), "leaked": hasattr(torch, "leak") or "LEAK" in os.environ}
    seen["gpus"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    (folder / "surroundings.json").write_text(json.dumps(seen))
    if "RUNNER_TEST_LEAK" in os.environ:
        torch.leak = os.environ["LEAK"] = "1"


def hang_while_told():
    if Path("hang").exists():
        hang()


def kill_parent():
    os.kill(os.getppid(), signal.SIGKILL)


def hold_board():
    """Fails if another job has the board, and otherwise keeps it for a while."""
    Path("board").touch(exist_ok=False)
    time.sleep(1.5)
    Path("board").unlink()


def meet():
    """Returns once four jobs are here at the same time."""
    Path(f"{os.getpid()}.here").touch()
    while len(list(Path().glob("*.here"))) < 4:
        time.sleep(0.1)


def hang():
    """With a child of its own, as compilers have, and deaf to polite signals."""
    child = subprocess.Popen(["sleep", "600"])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("the compiler is thinking", file=sys.stderr)
    Path("pids.partial").write_text(f"{os.getpid()} {child.pid}")
    Path("pids.partial").rename("pids")
    time.sleep(600)


def abort():
    print("chatter on stdout")
    print("the compiler gives up", file=sys.stderr)
    os.abort()


def fail():
    raise RuntimeError("no layout fits\nand a hundred more lines")


TROUBLE = {"hang": hang, "abort": abort, "raise": fail, "exit": lambda: sys.exit(0)}
TROUBLE |= {each.__name__: each for each in (hang_while_told, kill_parent, hold_board, meet)}
