"""Plants faults in ten kernels, and counts how many `runner.check` and the peers' rules catch."""

import argparse
import logging
import sys

from benchmarks.kernels.cases import FORMATS, cases
from benchmarks.kernels.tables import report
from benchmarks.kernels.trials import run_trial


def main() -> None:
    options = _parse()
    chosen = [case for name in options.formats for case in cases(name, options.seeds) if options.only in str(case)]
    if not chosen:
        sys.exit(f"No case has {options.only!r} in its name.")
    logging.disable(logging.ERROR)  # the check logs each failure in full
    outcomes = []
    for number, case in enumerate(chosen, start=1):
        outcome = run_trial(case)
        outcomes.append(outcome)
        print(f"{number} of {len(chosen)}: {case}: {outcome.message or 'passed'}", file=sys.stderr, flush=True)
    report(outcomes)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16", "fp32"])
    parser.add_argument("--seeds", type=int, default=20, help="runs of each correct kernel; a fault runs with seed 0")
    parser.add_argument("--only", default="", help="a part of the cases' names, such as 'attention, mask'")
    return parser.parse_args()


if __name__ == "__main__":
    main()
