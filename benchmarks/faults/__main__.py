"""Plants faults in simulated devices, and counts how many our checks and the peers' rules catch."""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.faults.groups import GROUPS
from benchmarks.faults.models import SEEDS
from benchmarks.faults.peers import RULES
from benchmarks.faults.tables import report
from benchmarks.faults.trials import OURS, PARITY, Case, fault_of, run_trial, start_worker
from runner.config.plan import STEADY_MALLOC
from tests.plugins.fault_kinds import SCALES


def main() -> None:
    options = _parse()
    cases = list(_cases(options))
    if unknown := [part for part in options.only if not any(part in str(case) for case in cases)]:
        sys.exit(f"No trial has {unknown[0]!r} in its name. --list shows them.")
    if not cases:
        sys.exit("These groups have none of these models.")
    os.environ.update(STEADY_MALLOC, OMP_NUM_THREADS="1")
    run = functools.partial(run_trial, with_peers=not options.without_peers, until_caught=options.until_caught)
    outcomes, processes = [], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        processes.Pool(options.processes, start_worker) as pool,
    ):
        if options.list:
            for case, fault in zip(cases, pool.imap(fault_of, cases), strict=True):
                if fault or not case.kind:
                    print(f"{case}, in {GROUPS[case.group].place(fault)}" if fault else case, flush=True)
            return
        trials = [(arithmetic, case) for arithmetic in options.formats for case in cases]
        for number, outcome in enumerate(pool.imap(run, trials), start=1):
            if outcome:
                outcomes.append(outcome)
                print(f"{number} of {len(trials)}: {outcome}", file=sys.stderr, flush=True)
    rules = [OURS, PARITY] if options.without_peers else [OURS, PARITY, *RULES]
    for name, group in GROUPS.items():
        if own := [each for each in outcomes if each.case.group == name]:
            report(group, own, rules, by_layer=group.has_right_layer and not options.until_caught)
    if any(each.problem for each in outcomes):
        sys.exit("Some trials are errors, and were not counted.")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--formats", nargs="+", choices=SCALES, default=list(SCALES))
    models = [model for group in GROUPS.values() for model in group.models]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--only", nargs="+", default=[], help="parts of trials' names, such as 'vit, stale input #0'")
    parser.add_argument("--seed", type=int, default=0, help="another one plants the faults at other sites")
    parser.add_argument("--without-peers", action="store_true", help="apply only our own checks")
    parser.add_argument("--until-caught", action="store_true", help="end each job at its first failed comparison")
    parser.add_argument("--list", action="store_true", help="show the faults and their sites, and run no job")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    return parser.parse_args()


def _cases(options: argparse.Namespace) -> Iterator[Case]:
    for name in options.groups:
        for model, kind in itertools.product(GROUPS[name].models, (None, *GROUPS[name].kinds)):
            for number in range(kind.times if kind else SEEDS):
                case = Case(name, model, kind, options.seed * SEEDS + number)
                if model in options.models and any(part in str(case) for part in options.only or [""]):
                    yield case


if __name__ == "__main__":
    main()
