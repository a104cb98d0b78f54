"""Runs one module on the device, beside eager PyTorch. Exits with 1 while the fault in case.json is there.
If it cannot tell, it exits with 2 or more.

    python repro.py [--config-dir DIR] [KEY=VALUE ...]

It needs the package `runner`. module.pt is a pickle, so run it only if you trust its sender.
"""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
CANNOT_TELL = 4


def make() -> tuple[Any, Any]:
    """The module in its harness, and its inputs. `runner` calls this under the device's interpreter."""
    import safetensors.torch
    import torch

    sys.path.append(str(HERE / "source"))
    harness = importlib.import_module("alone").ModuleHarness(**torch.load(HERE / "module.pt", weights_only=False))
    inputs = safetensors.torch.load_file(str(HERE / "inputs.safetensors"))
    for key, axes in json.loads((HERE / "case.json").read_text(encoding="utf-8"))["varied_axes"].items():
        importlib.import_module("torch._dynamo").maybe_mark_dynamic(inputs[key], axes)
    return harness, inputs


def optimizer(harness: Any, _factory: str, **args: Any) -> Any:
    """The job's custom optimizer, for the model within the harness."""
    module, _, name = _factory.rpartition(".")
    factory = getattr(importlib.import_module(module), name)
    return factory(harness.model.parameters() if isinstance(factory, type) else harness.model, **args)


def main() -> int:
    case = json.loads((HERE / "case.json").read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as out:
        here = json.dumps(f"file://{HERE}", ensure_ascii=False)
        job = ["model=custom", "model.factory=repro.make", f"hydra.searchpath=[{here}]"]
        quiet = ["tracking=false", "cache_dir=null", "device.stand_in=null", f"hydra.run.dir={out}"]
        command = [sys.executable, "-m", "runner", *case["overrides"], *job, *quiet, *sys.argv[1:]]
        done = subprocess.run(command, stdout=subprocess.DEVNULL)
        result_file = Path(out, "result.json")
        result: Any = json.loads(result_file.read_text()) if result_file.exists() else {"message": "It did not start."}
    checks = [result.get("checks", {}).get(name, {}) for name in ("parity", "layers", "update")]
    faults = [check["reason"] for check in checks if check.get("passed") is False]
    if case["symptom"] == result.get("verdict"):
        faults.append(result["message"])
    if faults:
        print(f"FAILS: {faults[0]}")
        return 1
    shown = checks[0].get("passed")
    print(f"No fault: {checks[0]['reason']}" if shown else f"Cannot tell: {result['message'] or checks[0]['reason']}")
    if missing := [key for key in case["left_out"] if not any(each.startswith(key) for each in sys.argv[1:])]:
        print(f"The job that failed also had {', '.join(missing)}. Give those as arguments.")
    if shown:
        return 0
    return done.returncode if done.returncode > 1 else CANNOT_TELL


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:  # Python's own exit code would read as the fault
        traceback.print_exc()
        sys.exit(CANNOT_TELL)
