"""Step times as metrics."""

from __future__ import annotations

from typing import Sequence

import numpy as np

WARMUP_STEPS = 2  # the first steps pay for allocation and cold caches


def timing_metrics(seconds: Sequence[float], batch_size: int) -> dict[str, float]:
    warm = seconds[min(WARMUP_STEPS, len(seconds) - 1) :]
    percentiles = {f"step_ms_p{rank}": 1000 * float(np.percentile(warm, rank)) for rank in (50, 90, 99)}
    return {**percentiles, "samples_per_s": batch_size * len(warm) / sum(warm)}
