"""One job from its composed config to its result, whatever becomes of the worker."""

import dataclasses
import logging
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.config import executable_keys, schema
from runner.config.plan import Launch, Plan, make_plan, plain_config
from runner.errors import CannotWrite, InvalidInput, JobError, describe
from runner.protocol import events
from runner.protocol.job import Symptom
from runner.protocol.result import Placement, Provenance, Result
from runner.reports import job_page, wording
from runner.reports.progress import Progress
from runner.storage.results import RESULT, write_result
from runner.storage.secrets import SECRETS, library_logs_to
from runner.supervisor import inputs, ownership
from runner.supervisor.backlog import Backlog
from runner.supervisor.folder import remove_leftovers, reserved_space, save_result, scrub_hydras_files
from runner.supervisor.locks import hold_lock, machine_lock
from runner.supervisor.process import record_death, run_worker
from runner.supervisor.signals import Interruption
from runner.tracking.job_run import UNRECORDED, Tracker, sync_advice

WorkerTask = Literal["run", "reload", "locate", "probe_environment", "probe_device"]
OWN_MODELS = {"check": "linear", "conformance": "suite"}
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class ComposedJob:
    """The job that Hydra is running now."""

    folder: Path
    plan: Plan | None  # None if the config is invalid, which the result then says
    result: Result
    policy: schema.RunPolicy

    @classmethod
    def of(cls, composed: DictConfig) -> "ComposedJob":
        run = HydraConfig.get()
        refusal = None
        try:
            composed, run = executable_keys.adopt(composed, run)
        except InvalidInput as error:
            refusal = error
        folder = Path(run.runtime.output_dir)
        config = plain_config(composed, run.runtime.choices)
        SECRETS.learn_from_process(executable_keys.typed_overrides(run))  # a launcher may have started a new process
        SECRETS.learn(config)
        config = SECRETS.masked(config)
        scrub_hydras_files(folder)
        chosen, model = config["choice"], config["model"]
        name = next(str(n) for n in (model.get("name"), model.get("factory"), chosen["model"]) if n and n != "???")
        name = OWN_MODELS.get(chosen["mode"], name)
        if refusal:
            name = Path(str(composed.executable)).name
        result = Result(Placement(chosen["device"]), name, chosen["mode"], config=config)
        result.provenance |= Provenance(command=_command(run)).entries()
        policy = schema.RunPolicy()
        try:
            policy = schema.validate_policy(config)
            result.tags = {name: value for name, value in policy.tags.items() if value is not None}
            if refusal:
                raise refusal
            return cls(folder, make_plan(composed, run), result, policy)
        except JobError as error:
            result.verdict, result.message = error.verdict, SECRETS.scrub(describe(error))
            return cls(folder, None, result, policy)


def _command(run: HydraConf) -> str:
    flags = [f"--config-dir={each.path}" for each in run.runtime.config_sources if each.provider == "command-line"]
    if run.job.config_name != "config":
        flags.append(f"--config-name={run.job.config_name}")
    search_path = [each for each in run.overrides.hydra if each.startswith("hydra.searchpath")]
    overrides = executable_keys.typed_overrides(run)
    keys = [re.sub(r"^\+\+(tags\.[\w-]+)='([\w./ -]*)'$", r"\1=\2", each) for each in overrides]  # as typed
    return shlex.join(map(SECRETS.scrub, ["python", "-m", "runner", *flags, *search_path, *keys]))


@dataclass(frozen=True)
class JobContext:
    """What a job gets from the command or sweep that runs it. The defaults are for a single job."""

    interruption: Interruption
    progress: Progress
    threads: int | None = None
    parent_run: Callable[[], str | None] | None = None  # given in a sweep
    explain: Callable[[Result], str | None] = lambda result: None  # the reason, if it is a known failure
    backlog: Backlog | None = None  # given where this process runs a sweep's jobs in turn

    def adapt(self, launch: Launch) -> Launch:
        limits = dict.fromkeys(THREAD_VARIABLES, str(self.threads)) if self.threads else {}
        if launch.env.keys() & limits:  # the user's own choice
            limits = {}
        return dataclasses.replace(launch, env=launch.env | limits, warm=launch.warm and bool(self.parent_run))


def supervise(job: ComposedJob, context: JobContext) -> None:
    """Run the job, filling in its result."""
    folder, result = job.folder, job.result
    outputs = ownership.outputs_of(result.config)
    if job.plan:
        try:
            needed = ownership.needed_by(job.plan, folder)
            ownership.require_room(folder, outputs, needed)
            ownership.clear(folder, needed)
            remove_leftovers(folder)
        except InvalidInput as error:
            result.verdict, result.message = error.verdict, describe(error)
            job = dataclasses.replace(job, plan=None)
    if not job.plan:  # it leaves all but the result as it is
        outputs = [RESULT, "report.html", "supervisor.log"] if context.parent_run else [RESULT]
        ownership.require_room(folder, outputs)
    with ownership.writing(folder, outputs):
        _run_and_record(job, context)


def _run_and_record(job: ComposedJob, context: JobContext) -> None:
    folder, result = job.folder, job.result
    result.started_at = result.finished_at = _now()
    if not job.plan and not context.parent_run:  # a mistyped command is not worth importing MLflow
        write_result(result, folder / RESULT)
        return
    with library_logs_to(folder / "supervisor.log"):
        # Of several nodes, the first records the job.
        recorded = job.policy.tracking and not (job.plan and job.plan.job.follows_another_node)
        tracker = Tracker(result, folder, context.parent_run, enabled=recorded)
        if job.plan:
            _run(job.plan, result, tracker, context)
        if context.backlog:
            context.backlog.wait()  # Matplotlib cannot draw on two threads at once
        result.known_failure = context.explain(result)
        result.finished_at = _now()
        with suppress(CannotWrite, OSError):  # the last attempt says what is wrong
            write_result(result, folder / RESULT)  # now, in case MLflow hangs
            if result.loss_curves:
                from runner.reports import pictures  # loading NumPy would slow down --help

                pictures.draw_comparison(result, folder)
            job_page.write(result, folder)
        if recorded and context.backlog:
            save_result(result, folder)
            context.backlog.add(folder, lambda: _finish_recording(tracker, job, context.progress))
            return
        if recorded:
            context.progress.show("Recording in MLflow")
        _finish_recording(tracker, job, context.progress)


def _finish_recording(tracker: Tracker, job: ComposedJob, progress: Progress) -> None:
    if failure := tracker.finish():
        job.result.warnings.append(f"{UNRECORDED}: {failure}. {sync_advice(job.folder)}")
        progress.warn(job.result.warnings[-1])
    save_result(job.result, job.folder)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _run(plan: Plan, result: Result, tracker: Tracker, context: JobContext) -> None:
    used = inputs.Inputs(plan.resolved, plan.path_keys)
    settled: list[events.Locating] = []

    def on_event(event: events.Event) -> None:
        if isinstance(event, events.Locating):
            settled.append(event)
        if isinstance(event, events.SourceLoaded):
            used.add(event.path)
        event.apply(result)
        tracker.follow(event)
        context.progress.follow(event)

    with reserved_space(Path(plan.job.folder)):
        run_worker_task("run", plan, result, context, on_event)
    if result.verdict in ("crashed", "timeout") and settled:
        on_event(events.Warned(f"Locating stopped: {result.message}"))
        result.verdict, result.message, result.crash = settled[-1].verdict, settled[-1].message, None
    elif plan.job.locate and result.crash and wording.stopped_in_the_device(result):
        _locate_after_death(plan, result, context, on_event)
    if result.verdict == "passed" and plan.job.mode.reload and result.evidence in ("ran", "matched"):
        run_worker_task("reload", plan, result, context, on_event)
    with suppress(CannotWrite, OSError):  # without it, a resumed sweep runs the job again
        used.save(Path(plan.job.folder))


def _locate_after_death(plan: Plan, result: Result, context: JobContext, on_event: events.Listener) -> None:
    """In a new worker, which tries each candidate in a process of its own. The timeout applies to each of those."""
    assert result.crash
    kind: Literal["timeout", "crashed"] = "timeout" if result.verdict == "timeout" else "crashed"
    symptom = Symptom(kind, [], str(result.crash.signal or result.crash.exit_status), plan.launch.timeout)
    job = dataclasses.replace(plan.job, symptom=symptom)
    launch = dataclasses.replace(plan.launch, timeout=None)
    own = Result(result.device, result.model, result.mode)

    def on_own_event(event: events.Event) -> None:
        if isinstance(event, events.Finished):
            event.apply(own)
        elif isinstance(event, events.Activity | events.Warned) or getattr(event, "located", None):
            on_event(event)

    run_worker_task("locate", dataclasses.replace(plan, job=job, launch=launch), own, context, on_own_event)
    if own.verdict != "passed":
        on_event(events.Warned(f"Locating stopped: {own.message}"))


def run_worker_task(
    task: WorkerTask, plan: Plan, result: Result, context: JobContext, on_event: events.Listener
) -> None:
    """Run a worker once the device is free. If it gives `result` no verdict, give one."""
    interruption = context.interruption
    ending = None
    log = Path(plan.job.folder, "probe.log" if task.startswith("probe") else "worker.log")
    board = [machine_lock(plan.board)] if plan.board else []
    try:
        with hold_lock(board, interruption, lambda: context.progress.show("Waiting for the device")) as is_held:
            if is_held:
                launch = context.adapt(plan.launch)
                ending = run_worker(launch, task, plan.job, log, on_event, interruption)
        if ending is None or ending.cause == "interrupted":
            last_line = f"; {result.message}" if result.verdict == "interrupted" and result.losses else ""
            result.verdict, result.message = "interrupted", f"stopped by {interruption.signal}{last_line}"
        elif ending.cause != "verdict":
            record_death(result, ending, plan.launch.timeout)
    except Exception as error:
        logging.getLogger(__name__).exception("The worker could not be run")
        result.verdict = error.verdict if isinstance(error, JobError) else "error"
        result.message = SECRETS.scrub(describe(error))
