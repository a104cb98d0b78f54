"""The simulated device, with one fault in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner.errors import Phase
from runner.origins import OriginTracker
from runner.protocol.job import DeviceSettings
from runner.step import Step, Tensors
from tests.plugins.fault_kinds import KINDS, Call, Kind
from tests.plugins.simulated import ARITHMETICS, Simulated, SimulatedExecutable


class Site(NamedTuple):
    module: str
    phase: Phase
    operator: str


class Fault(NamedTuple):
    kind: Kind
    site: Site


class WithFault(Simulated):
    """`kind` is a position in KINDS. The fault is in every program that has the module."""

    def __init__(self, settings: DeviceSettings, arithmetic: str, kind: int, module: str, operator: str) -> None:
        super().__init__(settings, arithmetic)
        self._fault = Fault(KINDS[kind], Site(module, KINDS[kind].phase, operator))

    def compile(self, step: Step, folder: Path) -> "FaultyExecutable":
        return FaultyExecutable(step, self.arithmetic, self._fault)


class FaultyExecutable(SimulatedExecutable):
    def __init__(self, step: Step, arithmetic: str, fault: Fault | None) -> None:
        super().__init__(step, ARITHMETICS[arithmetic])
        self.planter = _Planter(step, arithmetic, fault)
        self.gradients: Tensors = {}  # of the last step
        if step.optimizer:
            [optimizer] = self.optimizer.members
            for name, p in step.trainable().items():
                owned = [p, *optimizer.state[p].values()]
                self.planter.owners |= dict.fromkeys(map(id, owned), name.rpartition(".")[0])
            self._update, optimizer.step = optimizer.step, self._faulty_update

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), self.planter.origins.following(), self.planter:
            yield

    def _faulty_update(self) -> None:
        self.gradients = {name: p.grad for name, p in self.step.trainable().items() if p.grad is not None}
        self.planter.updated = ""
        with self.planter:
            self._update()
        self.planter.updated = None


class _Planter(TorchDispatchMode):
    def __init__(self, step: Step, arithmetic: str, fault: Fault | None) -> None:
        super().__init__()
        self.origins, self._arithmetic, self._fault = OriginTracker(step.model), arithmetic, fault
        self.owners: dict[int, str] = {}  # the module of each parameter and of its optimizer state
        self.updated: str | None = None  # during the update, the module that it has come to
        self.sites: dict[Site, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.updated is None:
            origin = self.origins.origin_in_dispatch()
            site = Site(origin.module, origin.phase, func.overloadpacket.__name__)
        else:
            self.updated = next((self.owners[id(x)] for x in args if id(x) in self.owners), self.updated)
            site = Site(self.updated, "update", func.overloadpacket.__name__)
        if args and isinstance(args[0], torch.Tensor) and not args[0].is_floating_point():
            return func(*args, **kwargs or {})
        self.sites[site] = None
        if self._fault and site == self._fault.site:
            generator = torch.Generator().manual_seed(0)
            return self._fault.kind.fault(Call(func, args, kwargs or {}, self._arithmetic, generator))
        return func(*args, **kwargs or {})
