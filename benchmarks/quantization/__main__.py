"""Plants faults in quantized devices and in quantizers, and counts how many `runner.check` and 20 dB catch."""

import argparse
import logging
import sys
import time

from benchmarks.quantization import cases
from benchmarks.quantization.tables import report, report_smallest
from benchmarks.quantization.trials import Outcome, run_trial

IN_THE_JOB_ALONE = ("cnn:conv1", "cnn:head", "int8:up", "int8_weights:up", "int4_weights:up", "fp8:up")


def main() -> None:
    options, started = _parse(), time.monotonic()
    chosen = [case for case in (*cases.faulty(), *cases.correct(options.seeds)) if options.only in case.name]
    places = [place for place in IN_THE_JOB_ALONE if options.only in f"job alone, {place}"]
    if not (chosen or places):
        sys.exit(f"No case has {options.only!r} in its name.")
    logging.disable(logging.ERROR)  # the check logs each failure in full
    if chosen:
        report([_shown(case) for case in chosen])
    if places:
        report_smallest({place: _smallest_caught(place) for place in places})
    print(f"\nIt took {(time.monotonic() - started) / 60:.1f} minutes.")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="runs of each correct case; a fault runs with seed 0")
    parser.add_argument("--only", default="", help="a part of the cases' names, such as 'cnn:conv1' or 'job alone'")
    return parser.parse_args()


def _shown(case: cases.Case) -> Outcome:
    print(outcome := run_trial(case), file=sys.stderr, flush=True)
    return outcome


def _smallest_caught(place: str) -> float | None:
    return next((size for size, case in cases.in_the_job_alone(*place.split(":")) if _shown(case).accused), None)


if __name__ == "__main__":
    main()
