"""What a check is given. Each check is a module with a function `check(given) -> Finding`.

One that needs more data than the step's sample takes that data as further arguments.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Collection, ContextManager

import torch

from runner.checks.judging import Rules
from runner.checks.points import Point
from runner.devices.base import Executable
from runner.errors import JobError
from runner.reference import Reference
from runner.step import Step, Tensors

# Compiles a step that is derived from the job's, and frees it after the block. It takes a name for the program, and
# a text that distinguishes it from others of that name in the cache.
Compile = Callable[[Step, str, str], ContextManager[Executable]]


class ProgramFails(JobError):
    """The device cannot compile or run a check's own program. That says nothing against the job's step."""


@dataclass(frozen=True)
class Given:
    step: Step  # the device's side. A check derives its own programs from it
    reference: Reference  # the other side. Without `step.has_code` it cannot run
    program: Executable  # of `step`. It can take single steps with randomness off
    compile: Compile
    rules: Rules
    loss_only: bool = False  # Device.trains_with_loss_alone
    can_reset: bool = True  # the optimizer's state can be read and set
    executable: Executable | None = None  # the job's own. `program` is a second one where this cannot serve as that
    second: Point | None = None  # another input and other weights than those of `step`
    failed_batch: Tensors | None = None  # a later batch of the data, on which parity has failed
    agrees: bool = False  # parity has passed, and no other comparison has failed
    in_doubt: bool = True  # parity has not passed by a wide margin
    output_types: Callable[[torch.dtype], Collection[torch.dtype]] = lambda dtype: {dtype}  # Device.output_types
    replacement: Reference | None = None  # `step` in eager PyTorch, if the reference runs another module
    surrogates: Collection[str] = ()  # mode.surrogates
