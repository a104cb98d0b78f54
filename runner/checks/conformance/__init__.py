"""`mode=conformance`: whether a device implements runner/devices/base.py and its declared features correctly."""

from __future__ import annotations

import logging
from pathlib import Path

from runner.checks.conformance.cases import CASES
from runner.checks.conformance.harness import Harness
from runner.checks.log import CheckLog
from runner.devices.base import Device
from runner.errors import DeviceUnavailable, InvalidInput, VersionMismatch, describe
from runner.protocol.events import Reporter
from runner.protocol.result import Check

log = logging.getLogger(__name__)


def conformance(device: Device, folder: Path, report: Reporter, checks: CheckLog) -> None:
    if device.only_lowers:
        raise InvalidInput("the conformance suite runs programs, and this device only lowers them")
    for case, features in CASES.items():
        name = case.__name__
        if lacking := [feature for feature in features if feature not in device.features]:
            checks.record(name, Check.not_run(f"the device does not declare {lacking[0]}"))
            continue
        if "replicas" in features and "parallel" in device.features:
            checks.record(name, Check.not_run("its replicas are processes, which mode=train mode.replicas=2 checks"))
            continue
        report.stage("check", f"Conformance: {name}")
        harness = Harness(device, folder / name)
        try:
            case(harness)
        except (DeviceUnavailable, VersionMismatch):
            raise
        except Exception as error:
            log.info("%s failed", name, exc_info=True)
            checks.record(name, Check(False, reason=describe(error)))
        else:
            why_not = harness.why_unjudged
            checks.record(name, Check.not_run(why_not) if why_not else Check(True, reason=case.__doc__))
        finally:
            harness.close()
    passed = [checks.checks[name].passed for name in ("inference", "sgd")]
    checks.reach("matched" if all(passed) else "ran")
