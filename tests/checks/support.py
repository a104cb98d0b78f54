from runner.storage.results import read_tensors
from tests.plugins.fault_kinds import KINDS
from tests.plugins.shipped_kinds import LATE_STEP, SHIPPED_KINDS

FORMATS = ["fp32", "bf16", "mncore_half"]
TRAIN = ("mode=train", "mode.steps=3")


def simulated(arithmetic):
    return "device=simulated", f"device.arithmetic={arithmetic}"


def planted(kind, module, operator, arithmetic="fp32"):
    """A device with one of the benchmark's faults, by the start of its name."""
    number = next(number for number, each in enumerate(KINDS) if each.name.startswith(kind))
    keys = (f"+device.kind={number}", f"+device.module='{module}'", f"+device.operator={operator}")
    return *simulated(arithmetic), "device._target_=tests.plugins.with_fault.WithFault", *keys


def fusing(arithmetic="fp32"):
    return "device=fusing", f"device.arithmetic={arithmetic}"


def planted_in_shipped(kind, site, arithmetic="fp32", late_step=LATE_STEP):
    """The fusing device with one of SHIPPED_KINDS, by the start of its name. `site` is as in a `ShippedFault`."""
    number = next(number for number, each in enumerate(SHIPPED_KINDS) if each.name.startswith(kind))
    keys = (f"+device.kind={number}", f"+device.site='{site}'", f"+device.late_step={late_step}")
    return *fusing(arithmetic), "device._target_=tests.plugins.with_shipped_fault.WithShippedFault", *keys


def awkward(factory):
    return "model=custom", f"model.factory=tests.plugins.awkward.{factory}"


def blamed(result, check="layers"):
    rows = read_tensors(result.folder)
    return {(row["module"], row["phase"]) for row in rows if (row["check"], row["result"]) == (check, "failed")}
