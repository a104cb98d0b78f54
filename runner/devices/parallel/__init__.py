"""`mode.replicas` and `mode.parallel`: a torch device whose training step runs on several processes, the ranks.

On the job's side, `ranks` gives the orders and `executable` makes one program of the answers. On a rank, `plans` divide
the model, `rank_step` is that rank's part of the step, and `program` runs it.
"""

from __future__ import annotations

import dataclasses
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from runner.devices.base import Device, Executable
from runner.devices.parallel.executable import ShardedExecutable
from runner.devices.parallel.layout import Layout
from runner.devices.parallel.ranks import Ranks
from runner.devices.pytorch import Torch
from runner.errors import InvalidInput
from runner.protocol.job import Job
from runner.step import Step


class Parallel(Device):
    layout: Layout  # once it is open

    def __init__(self, alone: Torch, ranks: Ranks) -> None:
        """`alone` runs any step that is not sharded, in the job's own process."""
        super().__init__(alone.settings)
        self.alone, self._ranks = alone, ranks
        self.arithmetic, self.eager_place, self.dynamic = alone.arithmetic, alone.eager_place, alone.dynamic
        self.features = alone.features | {"randomness_switch"} if alone.is_eager else alone.features

    def open(self) -> None:
        self.alone.open()
        self._ranks.join()
        answers = [answer.fields for answer in self._ranks.ask("lay_out")]
        firsts = [answer["first_with_same_rows"] for answer in answers]
        shares = [sorted(set(firsts)).index(first) for first in firsts]
        self.layout = Layout(shares, joins_rows=max(shares) > 0 and answers[0]["communicates"])

    def as_one_process(self, step: Step) -> Step:
        """The job's step, divided as the ranks will divide it. The reference then computes what they should."""
        count = self.layout.count
        if step.micro_batches % count:
            raise InvalidInput(f"the plan gives {count} shares of the rows to {self._ranks.count} ranks unevenly")
        if self.layout.joins_rows:
            return dataclasses.replace(step, micro_batches=step.micro_batches // count, replicas=1)
        return dataclasses.replace(step, replicas=count)

    def compile(self, step: Step, folder: Path) -> Executable:
        return ShardedExecutable(self._ranks, self.layout, step) if step.sharded else self.alone.compile(step, folder)

    def versions(self) -> dict[str, str]:
        return self.alone.versions()

    def details(self) -> dict[str, Any]:
        return self.alone.details()


def needs_ranks(job: Job, device: Device) -> bool:
    """Another device may replicate by itself, or refuses to."""
    if job.replicas > 1 and "parallel" in device.features:
        return True
    for key, is_set in {"mode.parallel": job.mode.parallel, "mode.nodes": job.mode.nodes > 1}.items():
        if is_set and job.mode.trains:
            raise InvalidInput(f"device={job.device.name} does not support {key}; cpu, cuda, inductor and torch do")
    return False


@contextmanager
def on_ranks(job: Job, device: Device, shipped: bytes | None = None) -> Iterator[Parallel]:
    """No rank outlives the block. `shipped` is a pickle of the step and the plan, for a job without a config."""
    assert isinstance(device, Torch)
    ranks = Ranks(job, shipped)
    try:
        yield Parallel(device, ranks)
    finally:
        ranks.close()
