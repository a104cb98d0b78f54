"""How the jobs of a launcher share the machine."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from runner.errors import InvalidInput
from runner.host.limits import cores
from runner.supervisor.locks import machine_lock

Kind = Literal["in_process", "joblib", "submitit_local", "slurm", "other"]
KINDS: dict[str, Kind] = {"Basic": "in_process", "Joblib": "joblib", "Local": "submitit_local", "Slurm": "slurm"}


@dataclass(frozen=True)
class Sharing:
    """The properties are read where the job runs, which under Slurm is another machine."""

    kind: Kind
    at_once: int | None  # on one machine; None if a scheduler decides

    @classmethod
    def under(cls, launcher: Any, jobs: int) -> "Sharing":
        """`launcher` is the config's `hydra.launcher`."""
        kind = KINDS.get(launcher["_target_"].rpartition(".")[2].removesuffix("Launcher"), "other")
        if kind == "joblib":
            from joblib import effective_n_jobs

            if launcher["n_jobs"] == 0:
                raise InvalidInput("hydra.launcher.n_jobs=0 would run nothing")
            return cls(kind, min(effective_n_jobs(launcher["n_jobs"]), jobs))
        return cls(kind, {"in_process": 1, "submitit_local": min(cores(), jobs)}.get(kind))

    @property
    def seats(self) -> list[Path]:
        """submitit's local executor starts every job at once, so each waits for one of these locks."""
        if self.kind != "submitit_local":
            return []
        return [machine_lock(f"core{number}") for number in range(self.at_once or 1)]

    @property
    def threads(self) -> int | None:
        """None leaves the choice to torch."""
        if self.kind == "slurm":
            return int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or 1)
        if not self.at_once or self.at_once == 1:
            return None
        share = max(cores() // self.at_once, 1)
        own = os.environ.get("OMP_NUM_THREADS", "")
        return min(share, int(own) or share) if own.isdigit() else share

    @property
    def beside_others(self) -> bool:
        if self.kind == "slurm":
            return os.environ.get("SLURM_CPUS_ON_NODE") != str(os.cpu_count())
        return self.at_once != 1
