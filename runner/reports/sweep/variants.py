"""What tells apart jobs that share a model, a device and a mode."""

from collections.abc import Sequence

from runner.job import GROUPS
from runner.reports.stored import Entry

FOLDER = "folder"  # the last resort, for jobs that differ in a masked secret alone


def values(entry: Entry) -> dict[str, object]:
    return {**entry.settings, FOLDER: entry.folder.name}


def identity(entry: Entry, keys: Sequence[str]) -> tuple[str, ...]:
    result, known = entry.result, values(entry)
    return (result.model, result.device.requested, result.mode, *(str(known.get(key)) for key in keys))


def telling_keys(*sweeps: Sequence[Entry]) -> list[str]:
    """As few config keys as it takes to tell the jobs within each sweep apart. A group comes before its own keys."""

    def distinct(keys: Sequence[str]) -> int:
        return sum(len({identity(entry, keys) for entry in entries}) for entries in sweeps)

    candidates = dict.fromkeys([*GROUPS, *(key for entries in sweeps for entry in entries for key in entry.settings)])
    keys: list[str] = []
    told_apart = distinct(keys)
    for key in [*candidates, FOLDER]:
        if told_apart < sum(map(len, sweeps)) and distinct([*keys, key]) > told_apart:
            keys.append(key)
            told_apart = distinct(keys)
    return keys
