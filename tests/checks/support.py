from runner.storage.results import read_tensors
from tests.plugins.fault_kinds import KINDS

FORMATS = ["fp32", "bf16", "mncore_half"]
TRAIN = ("mode=train", "mode.steps=3")


def simulated(arithmetic):
    return "device=simulated", f"device.arithmetic={arithmetic}"


def planted(kind, module, operator, arithmetic="fp32"):
    """A device with one of the benchmark's faults, by the start of its name."""
    number = next(number for number, each in enumerate(KINDS) if each.name.startswith(kind))
    keys = (f"+device.kind={number}", f"+device.module='{module}'", f"+device.operator={operator}")
    return *simulated(arithmetic), "device._target_=tests.plugins.with_fault.WithFault", *keys


def awkward(factory):
    return "model=custom", f"model.factory=tests.plugins.awkward.{factory}"


def blamed(result, check="layers"):
    rows = read_tensors(result.folder)
    return {(row["module"], row["phase"]) for row in rows if (row["check"], row["result"]) == (check, "failed")}
