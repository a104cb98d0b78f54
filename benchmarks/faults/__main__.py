"""Plants faults in a simulated device, and counts how many our checks and the peers' rules catch."""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence

from benchmarks.faults.models import MODELS
from benchmarks.faults.peers import RULES
from benchmarks.faults.trials import OURS, PARITY, Outcome, Trial, run_trial
from runner.config.plan import STEADY_MALLOC
from tests.plugins.fault_kinds import KINDS, SCALES

CORRECT_SEEDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=SCALES, default=list(SCALES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0, help="another one plants the faults at other sites")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    counts = {None: CORRECT_SEEDS} | {number: kind.times for number, kind in enumerate(KINDS)}
    trials = [
        Trial(arithmetic, model, kind, options.seed * CORRECT_SEEDS + seed)
        for arithmetic in options.formats
        for model in options.models
        for kind, count in counts.items()
        for seed in range(count)
    ]
    os.environ.update(STEADY_MALLOC, OMP_NUM_THREADS="1")
    outcomes, processes = [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), processes.Pool(options.processes) as pool:
        for number, outcome in enumerate(pool.imap(run_trial, trials), start=1):
            if outcome:
                outcomes.append(outcome)
                print(f"{number} of {len(trials)}: {_described(outcome)}", file=sys.stderr, flush=True)
    _report(outcomes, options.formats)


def _report(outcomes: Sequence[Outcome], formats: Sequence[str]) -> None:
    by_format = [[each for each in outcomes if each.trial.arithmetic == name] for name in formats]
    faulty = [[each for each in group if each.site] for group in by_format]
    correct = [[each for each in group if not each.site] for group in by_format]
    _row("Rule", *(f"{name}: {what}" for name in formats for what in ("caught", "false alarms")))
    _row(*["---"] * (1 + 2 * len(formats)))
    for rule in (OURS, PARITY, *RULES):
        groups = (group for pair in zip(faulty, correct, strict=True) for group in pair)
        _row(rule, *(_share(rule in each.accusers for each in group) for group in groups))
    for what in ("at_the_right_layer", "at_that_layer_alone"):
        shares = (_share(getattr(each, what) for each in group) for group in faulty)
        _row(f"{OURS}, {what.replace('_', ' ')}", *(cell for share in shares for cell in (share, "")))
    print("\nMissed, or not at the right layer, and false alarms:")
    for each in outcomes:
        is_missed = each.site and not each.at_the_right_layer
        is_false_alarm = not each.site and OURS in each.accusers
        if is_missed or is_false_alarm:
            print(f"- {_described(each)}")


def _described(outcome: Outcome) -> str:
    trial, site = outcome.trial, outcome.site
    planted = f"{KINDS[trial.kind or 0].name} in {site.module or 'the model'} ({site.operator})" if site else "correct"
    named = ", ".join(f"{module or 'the model'} {phase}" for module, phase in outcome.named[:3]) or "no layer"
    verdict = f"blames {named}" if OURS in outcome.accusers else "passes"
    return f"{trial.arithmetic}, {trial.model}, {planted}: {verdict}"


def _share(hits: Iterable[bool]) -> str:
    counted = list(hits)
    return f"{sum(counted)} of {len(counted)}"


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
