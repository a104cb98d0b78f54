"""Step times as metrics."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from runner.modes.trial import Trial
from runner.protocol.events import Update
from runner.protocol.result import Provenance

WARMUP_STEPS = 2  # the first steps pay for allocation and cold caches
REFERENCE_STEPS = 3  # few, because a model that needs an accelerator is slow on the host


def record_timing(trial: Trial, seconds: Sequence[float], rate: str = "samples_per_s") -> None:
    warm = seconds[min(WARMUP_STEPS, len(seconds) - 1) :]
    metrics = {f"step_ms_p{rank}": 1000 * float(np.percentile(warm, rank)) for rank in (50, 90, 99)}
    metrics[rate] = trial.work.feed.batch_size * len(warm) / sum(warm)
    trial.report.send(Update(metrics=metrics))
    trial.report.provenance(Provenance(timed_steps=len(warm)))
    if len(seconds) > WARMUP_STEPS and trial.work.reference and not trial.device.is_reference:
        trial.report.progress("Timing eager PyTorch")
        reference = trial.work.reference.time_steps(1 + REFERENCE_STEPS)[1:]
        trial.report.send(Update(metrics={"reference_step_ms": 1000 * float(np.median(reference))}))
