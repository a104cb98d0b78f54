"""Building a Workload from a model, its weights and its data."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Collection, NamedTuple

import torch
from torch import nn

from runner.checks.zero_init import randomize_zero_init
from runner.data import Feed
from runner.devices.casting import widened, widened_batch
from runner.devices.pytorch.places import HOST
from runner.errors import InvalidInput
from runner.executables.manifest import ModelFacts
from runner.executables.model_exec import ExecutableFile
from runner.host.imports import instantiate
from runner.host.layouts import copy_together
from runner.host.seeding import seed_everything
from runner.model import InputSpec, Model
from runner.protocol.events import Reporter, Update
from runner.protocol.job import Fp8, Job
from runner.protocol.result import DataProvenance, Provenance, WeightsProvenance
from runner.quantization.layers import quantized_layers
from runner.quantization.unpacking import unpack
from runner.reference import find_place
from runner.step import Step, Tensors, assign
from runner.storage.weights import WeightsFile, fingerprint
from runner.tasks import task_of
from runner.tasks.base import Classes, Task
from runner.workload import feeds, from_executable
from runner.workload.base import NEW_RUN, Workload
from runner.workload.first_call import first_call
from runner.workload.fitting import require_pass_fits
from runner.workload.fp8 import LinearFP8, with_fp8
from runner.workload.initial_weights import build_network, read_named_weights
from runner.workload.quantizing import quantized
from runner.workload.transform import transformed

log = logging.getLogger(__name__)

DATA_WITHOUT_A_PATH = ("samples", "synthetic", "mnist")
NEW_TOKENS = 16


class Head(NamedTuple):
    size: int | None
    ids: list[str] | None  # the names of its classes
    is_new: bool  # a checkpoint's head may have another size, and is then not loaded


def prepare(job: Job, report: Reporter, lacks_dtypes: Collection[torch.dtype]) -> Workload:
    """Tensors of the types in `lacks_dtypes` are cast to float32.

    An executable file fixes the program, the head and the training state. If the job names the model too, that model's
    code gives the reference. Otherwise the step's module holds the tensors, and cannot be called.
    """
    report.stage("setup", "Loading the model")
    file, lacking = None, set(lacks_dtypes)
    if job.executable:
        file = ExecutableFile.unpack(Path(job.executable), Path(job.folder, "compile", "unpacked"))
        lacking -= {getattr(torch, spec.dtype) for spec in file.manifest.weights.values()}
    place, training = find_place(job.reference_device), job.mode.trains
    seed_everything(job.seed)
    model = _model(job, file, lacking)
    task, checkpoint, start = task_of(model.inputs), read_named_weights(job, model), NEW_RUN
    if file and not checkpoint:  # other weights start with a fresh optimizer
        start = file.optimizer_state
        checkpoint = file.weights() if file.manifest.has_weights or not job.model else None

    report.stage("data", "Reading the data")
    feed = feeds.open_feed(job, model.inputs, training, first_step=start.step)
    _report_batch_size(job, feed, report)

    report.stage("setup", "Loading the weights")
    head = _head(model, feed, checkpoint, file)
    # An executable has its weights under the names that a transform or a quantizer gives them.
    of_replacement = checkpoint if file and (job.transform or job.quantize) and not job.weights.checkpoint else None
    network, source = build_network(job, model, head.size, None if of_replacement else checkpoint, new_head=head.is_new)
    unpack(network, training=training)
    source = str(of_replacement.path) if of_replacement else source
    randomized = not training and source == "random" and not (job.graph_file or any(quantized_layers(network)))
    tensors = of_replacement.tensors if of_replacement else network.state_dict()
    weights = WeightsProvenance(source=source, sha256=fingerprint(tensors), woken=randomized)
    network = widened(network, lacking)
    if job.fp8 and job.model:
        network = _in_fp8(network, job.fp8, report)

    report.stage("data", "Reading the first batch")
    sample = copy_together(feed.first_batch(), HOST)  # a dataset may reuse its memory for the next batch
    if file and not job.model:
        step, classes = file.step(sample, network), from_executable.classes(file.manifest.model, head.ids)
    else:
        step, classes = _first_step(job, task, network, sample, head.ids, place)
    if classes:
        feed = feeds.with_labels(job, feed, classes)
        step = dataclasses.replace(step, sample=feed.with_labels(step.sample, next(feed.indices())))
    if randomized:
        randomize_zero_init(step)
    repeat_batch = feeds.repeats_batch(job, feed.dataset)
    steps = feeds.count_steps(job, feed, repeat_batch)
    if training:
        schedule, iterations = job.optimizer.rates(start.step + steps), job.mode.device_iterations
        step = dataclasses.replace(step, optimizer=job.optimizer, schedule=schedule, device_iterations=iterations)
    if file:
        report.provenance(Provenance(executable={"path": str(file.path), **file.manifest.device.versions}))
    facts = file.manifest.model if file else _facts(job, model.inputs, feed, head, classes, source)

    evaluation = feeds.evaluation_feed(job, model.inputs, feed, classes) if classes else None
    if job.mode.min_accuracy is not None and not (evaluation if training else task.has_targets(feed, step.sample)):
        raise InvalidInput("mode.min_accuracy needs a classifier, and data in folders of its classes")
    if job.mode.eval_every and training and not evaluation:
        raise InvalidInput("mode.eval_every needs a classifier, and data with labels")
    data = _data_provenance(model, feed, step, evaluation)
    report.provenance(Provenance(weights=weights, data=data, seed=job.seed))
    if job.skip_damaged:
        report.send(Update(metrics={"skipped_files": len(data["skipped"])}))
    shown = None if head.size == 0 else task.shown_classes(feed, classes)  # without a head it returns features
    work = Workload(step, place, feed, steps, repeat_batch, task, facts, model, shown, evaluation, start, file)
    if job.quantize:
        report.stage("setup", "Quantizing the model")
        work = quantized(work, job.quantize)
    if job.transform:
        report.stage("setup", "Transforming the model")
        work = transformed(work, job.transform.target, job.transform.options)
    if file:
        file.require_fit(work.step)
    if of_replacement:
        _load_into_both(work, of_replacement)
    return work


def _load_into_both(work: Workload, weights: WeightsFile) -> None:
    weights.load_into(work.step.model)
    if work.original:
        followed = work.original.followed
        assign(followed.weights(), followed.own_part(work.step.weights()))


def _model(job: Job, file: ExecutableFile | None, lacking: Collection[torch.dtype]) -> Model:
    if job.model:
        model = instantiate(job.model, Model)
    else:
        assert file
        model = from_executable.StoredModel(file)
    if job.mode.name == "generate":
        model.inputs = task_of(model.inputs).for_generation(job.mode.steps or NEW_TOKENS)
    elif model.inputs.batch:
        model.inputs = dataclasses.replace(model.inputs, batch=widened_batch(model.inputs.batch, lacking))
    return model


def _head(model: Model, feed: Feed, checkpoint: WeightsFile | None, file: ExecutableFile | None) -> Head:
    """Training on folders of classes gives the head one output for each of them, unless a file fixes the head."""
    saved_ids = checkpoint.classes if checkpoint else None
    if file:
        return Head(file.manifest.model.num_classes, saved_ids or file.manifest.model.class_ids, is_new=False)
    is_new = feed.training and bool(feed.dataset.classes)
    ids = list(feed.dataset.classes) if is_new else saved_ids or model.class_names
    model.class_names = ids
    return Head(len(ids) if ids else model.num_classes, ids, is_new)


def _in_fp8(network: nn.Module, settings: Fp8, report: Reporter) -> nn.Module:
    network = with_fp8(network, settings)
    if not (layers := sum(isinstance(module, LinearFP8) for module in network.modules())):
        raise InvalidInput("model.fp8=true would change nothing: the model has no nn.Linear layer")
    report.provenance(Provenance(fp8_layers=layers))
    return network


def _first_step(
    job: Job, task: Task, network: nn.Module, batch: Tensors, ids: list[str] | None, place: torch.device
) -> tuple[Step, Classes | None]:
    """The step without its optimizer and labels, and the classes of its head."""
    module = task.wrap(network)
    step = Step(module, batch, seed=job.seed, root=task.root, micro_batches=job.micro_batches, replicas=job.replicas)
    step = dataclasses.replace(step, sharded=job.replicas > 1)
    as_run = dataclasses.replace(step, optimizer=job.optimizer) if job.mode.trains else step
    require_pass_fits(as_run)
    # A model that computes its own loss may return it only in training mode.
    outputs = first_call(step if task.adds_loss else as_run, place)
    return step, task.head_classes(outputs, ids)


def _facts(job: Job, inputs: InputSpec, feed: Feed, head: Head, shown: Classes | None, source: str) -> ModelFacts:
    plugin = job.model
    assert plugin
    keys = {"_target_": plugin.target, **plugin.options, "pretrained": job.weights.pretrained, "fp8": bool(job.fp8)}
    if job.transform:
        keys.update(transform=job.transform.target, transform_args=job.transform.options)
    if job.quantize:
        keys["quantize"] = job.quantize
    takes_images = bool(inputs.preprocessing) or job.data.name == "images"
    data_without_a_path = "samples" if takes_images else "synthetic"
    return ModelFacts(
        name=keys.get("name") or keys.get("factory") or plugin.name,
        choice=plugin.name,
        keys={**keys, **(vars(job.fp8) if job.fp8 else {})},
        data=job.data.name if job.data.name in DATA_WITHOUT_A_PATH else data_without_a_path,
        batch_size=feed.batch_size // job.micro_batches,
        input_shape=list(inputs.shape) if inputs.batch is None else None,
        preprocessing=inputs.preprocessing,
        text=vars(inputs.text) if inputs.text else None,
        num_classes=head.size,
        class_ids=list(shown.ids) if shown else None,
        labels=list(shown.labels) if shown else None,
        weights_source=source,
        task=inputs.task,
        problem_type=inputs.problem_type,
        tokens=vars(inputs.tokens) if inputs.tokens else None,
    )


def _report_batch_size(job: Job, feed: Feed, report: Reporter) -> None:
    asked, actual = job.batch_size, feed.batch_size // job.micro_batches
    if actual != asked:
        report.send(Update(config={"batch_size": actual}))
        report.provenance(Provenance(asked_batch_size=asked))
        if job.chose_batch_size:
            log.warning(f"batch_size={asked} is not used: {feed.dataset.description} has {feed.batch_size} rows.")


def _data_provenance(model: Model, feed: Feed, step: Step, evaluation: Feed | None) -> DataProvenance:
    data = DataProvenance(source=feed.dataset.description, examples=len(feed.dataset), batch_size=feed.batch_size)
    data["first_batch_sha256"] = fingerprint(step.sample)
    if evaluation:
        data["evaluated_on"] = evaluation.dataset.description
    data["skipped"] = sorted({*feed.dataset.skipped, *(evaluation.dataset.skipped if evaluation else ())})
    if model.inputs.preprocessing:
        data["preprocessing"] = model.inputs.preprocessing
    if model.inputs.tokens:
        data["tokenizer"] = model.inputs.tokens.source or "bytes"
    return data
