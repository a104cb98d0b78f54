"""Sweeps as a user starts them, and made-up results for the reports to read."""

import json
from pathlib import Path

from runner.protocol.result import Check, Placement, Result
from runner.storage.results import write_result
from tests.support import PLUGINS

FAULTY = ("-m", "--config-dir", str(PLUGINS), "device=faulty", "model=linear", "hydra.sweep.dir=out")


def results(key, sweep="out"):
    """Each job's result.json, with its `folder`, by its value of the dotted `key`."""
    found = {}
    for path in Path(sweep).glob("*/result.json"):
        value = (result := json.loads(path.read_text()))["config"]
        for part in key.split("."):
            value = value[part]
        found[value] = {**result, "folder": path.parent}
    return found


def each(field, found):
    return {value: result[field] for value, result in found.items()}


def family(mlflow, sweep="out"):
    """The sweep's MLflow run, and the status of each of its children by id."""
    parent = mlflow.get_run(json.loads(Path(sweep, "sweep.json").read_text())["mlflow_run_id"])
    children = mlflow.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    return parent, {child.info.run_id: child.info.status for child in children}


def made_up(model="net", device="board", mode="train", *, stand_in=False, config=None, **fields):
    defaults = {
        "verdict": "passed",
        "evidence": "matched",
        "stage": None,
        "checks": {"parity": Check(True, 1e-5, 0.03)},
        "losses": [2.0, 1.0, 0.5],
        "metrics": {"step_ms_p50": 100.0, "step_ms_p90": 102.0, "reference_step_ms": 250.0, "compile_s": 3.0},
        "provenance": {
            "arithmetic": "fp32",
            "timed_steps": 10,
            "hardware": "a",
            "weights": {"source": "a file", "sha256": "1"},
        },
    }
    for name in ("metrics", "provenance"):
        fields[name] = defaults[name] | fields.get(name, {})
    choice = {"device": device, "model": "timm", "mode": mode}
    placement = Placement(device, "onnxruntime" if stand_in else device, stand_in)
    return Result(placement, model, mode, config={"choice": choice, "seed": 0, **(config or {})}, **defaults | fields)


def broken(model="net", message="no rule", verdict="error", stage="export", **fields):
    return made_up(model, verdict=verdict, stage=stage, message=message, evidence=None, losses=[], **fields)


def store_sweep(folder, made):
    for number, result in enumerate(made):
        write_result(
            result, Path(folder, f"job {number}#", "not_run.json" if result.verdict == "skipped" else "result.json")
        )
        Path(folder, f"job {number}#", "worker.log").write_text(f"the log of {result.model}")
    return str(folder)
