"""One job from its composed config to its result, whatever becomes of the worker."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from runner import events
from runner.errors import JobError, describe
from runner.files import write_text
from runner.reports import terminal
from runner.result import Placement, Result
from runner.supervisor.interruption import Interruption
from runner.supervisor.plan import Plan, make_plan
from runner.supervisor.postmortem import record_death
from runner.supervisor.process import run_worker
from runner.supervisor.tracking import Tracker

# What an earlier job in the same folder may have left, and a reader would take for this one's.
OUTPUTS = ("result.json", "predictions.csv", "worker.log", "supervisor.log")


def supervise(config: DictConfig, interruption: Interruption) -> Result:
    run = HydraConfig.get()
    folder, choices = Path(run.runtime.output_dir), run.runtime.choices
    for name in OUTPUTS:
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / "compile", ignore_errors=True)
    result = Result(Placement(choices["device"]), _model_name(config) or choices["model"], choices["mode"])
    try:
        plan = make_plan(config, run)
    except JobError as error:
        result.verdict, result.message = error.verdict, describe(error)
        result.save(folder / "result.json")
    else:
        with _library_logs_to(folder / "supervisor.log"):
            _run(plan, folder, result, interruption)
    terminal.summarize(result, folder)
    return result


def _run(plan: Plan, folder: Path, result: Result, interruption: Interruption) -> None:
    write_text(folder / "job.json", plan.job.to_json())
    tracker = Tracker(plan.resolved, result, folder)
    with terminal.Progress() as progress:

        def on_event(event: events.Event) -> None:
            events.apply(event, result)
            tracker.follow(event)
            progress.follow(event)

        try:
            ending = run_worker(plan.launch, folder / "job.json", folder / "worker.log", on_event, interruption)
            if ending.cause == "interrupted":
                result.verdict, result.message = "interrupted", f"stopped by {interruption.signal}"
            elif ending.cause != "verdict":
                record_death(result, ending, plan.launch.timeout)
        except Exception as error:
            logging.getLogger(__name__).exception("The worker could not be run")
            result.verdict, result.message = error.verdict if isinstance(error, JobError) else "error", describe(error)

        result.save(folder / "result.json")  # now, in case MLflow hangs
        progress.show("Recording in MLflow")
        if failure := tracker.finish():
            on_event({"kind": "warning", "text": f"MLflow did not record all of this job: {failure}"})
        result.save(folder / "result.json")


def _model_name(config: DictConfig) -> str | None:
    names = (
        OmegaConf.select(config, key, throw_on_resolution_failure=False) for key in ("model.name", "model.factory")
    )
    return next((str(name) for name in names if name), None)


@contextmanager
def _library_logs_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    logging.captureWarnings(True)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        handler.close()
