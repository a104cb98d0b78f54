"""Replays faults that others have reported, each beside a twin without the fault. See docs/replay.md."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.replay import tables, trials
from benchmarks.replay.cases import CASES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, metavar="NAME")
    parser.add_argument("--folder", type=Path, help="keeps the results, and leaves out the trials that it has")
    parser.add_argument("--admit-only", action="store_true", help="only shows which faults reproduce, without runner")
    options = parser.parse_args()
    cases = [CASES[name] for name in options.cases]
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        trials.run("plain", cases, folder)
        cases = tables.admitted(cases, folder)
        if not options.admit_only:
            trials.run("checking", cases, folder)
            tables.report(cases, folder)


if __name__ == "__main__":
    main()
