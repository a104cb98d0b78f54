"""Runs one module on the device, beside eager PyTorch. Exits with 1 while the fault in case.json is there.

    python repro.py [--config-dir DIR] [KEY=VALUE ...]

It needs the package `runner`. module.pt is a pickle, so run it only if you trust its sender.
"""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


def make() -> tuple[Any, Any]:
    """The module in its harness, and its inputs. `runner` calls this under the device's interpreter."""
    import safetensors.torch
    import torch

    sys.path.append(str(HERE / "source"))
    harness = importlib.import_module("alone").Alone(**torch.load(HERE / "module.pt", weights_only=False))
    return harness, safetensors.torch.load_file(str(HERE / "inputs.safetensors"))


def main() -> int:
    case = json.loads((HERE / "case.json").read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as out:
        job = [
            "model=custom",
            "model.factory=repro.make",
            f"hydra.searchpath=[{json.dumps(f'file://{HERE}', ensure_ascii=False)}]",
        ]
        quiet = ["tracking=false", "cache_dir=null", f"hydra.run.dir={out}"]
        command = [sys.executable, "-m", "runner", *case["overrides"], *job, *quiet, *sys.argv[1:]]
        done = subprocess.run(command, stdout=subprocess.DEVNULL)
        if done.returncode not in (0, 1, 4):  # it never got to the device
            result_file = Path(out, "result.json")
            print(json.loads(result_file.read_text())["message"] if result_file.exists() else "The job did not start.")
            return done.returncode
        result = json.loads(Path(out, "result.json").read_text())
    parity = result["checks"].get("parity", {})
    fault = result["message"] if done.returncode == 4 else parity.get("passed") is False and parity["reason"]
    print(f"FAILS: {fault}" if fault else f"No fault: {parity.get('reason', result['evidence'])}")
    return int(bool(fault))


if __name__ == "__main__":
    sys.exit(main())
