"""From a job's model and data to the step that a device is given."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Any

from torch import nn

from runner.checks.reference import rehearse
from runner.checks.waking import wake
from runner.data import Feed
from runner.dispatch import instantiate
from runner.errors import InvalidInput
from runner.events import Reporter
from runner.executables.manifest import ModelFacts
from runner.executables.shipping import Shipped
from runner.fp8 import LinearFP8, with_fp8
from runner.job import Fp8, Job
from runner.model import Classifier, Model
from runner.modes.trial import Classes, Workload
from runner.step import Step, Tensors
from runner.weights import WeightsFile, fingerprint
from runner.worker import feeds
from runner.worker.classes import classes_of_head
from runner.worker.from_executable import ShippedModel, read_any_weights, weights_of
from runner.worker.initial_weights import build_network, seed_everything

log = logging.getLogger(__name__)

DATA_WITHOUT_A_PATH = ("samples", "synthetic", "mnist")


def prepare(job: Job, report: Reporter) -> Workload:
    training = job.mode.trains
    report.stage("setup", "Loading the model")
    seed_everything(job.seed)
    shipped = Shipped.unpack(Path(job.executable), Path(job.folder, "compile", "unpacked")) if job.executable else None
    model = _model(job, shipped)
    checkpoint = _named_weights(job, model, shipped)

    report.stage("data", "Reading the data")
    feed = feeds.open_feed(job, model, training)
    batch_size = feed.batch_size // job.micro_batches
    if batch_size != job.batch_size:
        report.record(config={"batch_size": batch_size}, provenance={"asked_batch_size": job.batch_size})
        if job.chose_batch_size:
            log.warning(
                f"batch_size={job.batch_size} is not used: {feed.dataset.description} has {feed.batch_size} rows."
            )

    report.stage("setup", "Loading the weights")
    # Training on classes gives the head one output for each of them, unless its size is compiled.
    new_head = training and bool(feed.dataset.classes) and not shipped
    ids = list(feed.dataset.classes) if new_head else checkpoint and checkpoint.classes
    num_classes = shipped.manifest.model.num_classes if shipped else len(ids) if ids else model.num_classes
    network, source = build_network(job, model, num_classes, checkpoint, new_head=new_head)
    weights = {"source": source, "sha256": fingerprint(network.state_dict())}
    if job.fp8 and job.model:
        network = _in_fp8(network, job.fp8, report)

    report.stage("data", "Reading the first batch")
    step, classes = _step(job, model, network, feed, ids or None, shipped)
    if classes:
        feed = feeds.labelled(job, feed, classes)
        step = dataclasses.replace(step, sample=feed.with_labels(step.sample, next(feed.indices())))
    facts = shipped.manifest.model if shipped else _facts(job, model, batch_size, num_classes, classes, source)
    if model.inputs.text and not training:
        vocabulary = feed.dataset.vocabulary
        classes = Classes.named([*vocabulary, *map(str, range(len(vocabulary), model.inputs.text.vocabulary_size))])
    if woken := not training and source == "random":
        wake(step)

    repeat_batch = feeds.repeats_batch(job, feed.dataset)
    steps = feeds.count_steps(job, feed, repeat_batch)
    first_step = shipped.state.step if shipped and not job.weights.checkpoint else 0
    if training:
        schedule = job.optimizer.schedule(first_step + steps)
        step = dataclasses.replace(
            step, optimizer=job.optimizer, schedule=schedule, device_iterations=job.mode.device_iterations
        )
    if shipped:
        shipped.require_fit(step)
    evaluation = feeds.evaluation_feed(job, model, feed, classes) if training else None
    if job.mode.min_accuracy is not None and not (evaluation if training else feed.labels or feeds.has_answers(step)):
        raise InvalidInput("mode.min_accuracy needs a classifier, and data in folders of its classes")

    data = _data_provenance(model, feed, step, evaluation)
    report.record(provenance={"weights": {**weights, "woken": woken}, "data": data, "seed": job.seed})
    if job.skip_damaged:
        report.record(metrics={"skipped_files": len(data["skipped"])})
    if shipped:
        report.record(provenance={"executable": {"path": job.executable, **shipped.manifest.device.versions}})
    classes = None if num_classes == 0 else classes  # a model without a head returns features
    return Workload(step, feed, steps, repeat_batch, model, facts, classes, evaluation, shipped, first_step)


def _model(job: Job, shipped: Shipped | None) -> Model:
    if job.model:
        return instantiate(job.model, Model)
    assert shipped
    return ShippedModel(shipped)


def _named_weights(job: Job, model: Model, shipped: Shipped | None) -> WeightsFile | None:
    """None leaves them to the model."""
    if job.weights.checkpoint:
        return model.adapt(read_any_weights(Path(job.weights.checkpoint), job.weights.checkpoint_key, Path(job.folder)))
    if job.weights.checkpoint_key:
        raise InvalidInput("model.checkpoint_key chooses within a file; name that with model.checkpoint")
    return weights_of(shipped) if shipped and (shipped.manifest.has_weights or not job.model) else None


def _step(
    job: Job, model: Model, network: nn.Module, feed: Feed, ids: list[str] | None, shipped: Shipped | None
) -> tuple[Step, Classes | None]:
    """Without its optimizer and, if it is a classifier's, without labels."""
    classifier = model.inputs.of_classifier
    module, root = (Classifier(network), "network") if classifier else (network, "")
    if shipped and not job.model:
        step = shipped.step(feed.first_batch(), network)
        facts = shipped.manifest.model
        stored = Classes(facts.class_ids, facts.labels) if facts.class_ids and facts.labels else None
        return step, _classes(len(stored.ids), ids) if stored and ids and ids != stored.ids else stored
    step = Step(
        module, feed.first_batch(), seed=job.seed, root=root, micro_batches=job.micro_batches, replicas=job.replicas
    )
    # Any other model may return its loss in training mode alone.
    trains = job.mode.trains and not classifier
    outputs = _first_call(dataclasses.replace(step, optimizer=job.optimizer) if trains else step)
    ids = ids or (shipped.manifest.model.class_ids if shipped else None)
    return step, _classes(outputs["logits"].shape[1], ids) if classifier else None


def _facts(
    job: Job, model: Model, batch_size: int, num_classes: int | None, classes: Classes | None, source: str
) -> ModelFacts:
    assert job.model
    inputs, options = model.inputs, job.model.options
    keys = {"_target_": job.model.target, **options, "pretrained": job.weights.pretrained, "fp8": bool(job.fp8)}
    takes_images = bool(inputs.preprocessing) or job.data.name == "images"
    return ModelFacts(
        name=options.get("name") or options.get("factory") or job.model.name,
        choice=job.model.name,
        keys={**keys, **(vars(job.fp8) if job.fp8 else {})},
        data=job.data.name if job.data.name in DATA_WITHOUT_A_PATH else "samples" if takes_images else "synthetic",
        batch_size=batch_size,
        input_shape=list(inputs.shape) if inputs.batch is None else None,
        preprocessing=inputs.preprocessing,
        text=vars(inputs.text) if inputs.text else None,
        num_classes=num_classes,
        class_ids=list(classes.ids) if classes else None,
        labels=list(classes.labels) if classes else None,
        weights_source=source,
    )


def _data_provenance(model: Model, feed: Feed, step: Step, evaluation: Feed | None) -> dict[str, Any]:
    data: dict[str, Any] = {
        "source": feed.dataset.description,
        "examples": len(feed.dataset),
        "batch_size": feed.batch_size,
    }
    data["first_batch_sha256"] = fingerprint(step.sample)
    if evaluation:
        data["evaluated_on"] = evaluation.dataset.description
    data["skipped"] = sorted({*feed.dataset.skipped, *(evaluation.dataset.skipped if evaluation else ())})
    if model.inputs.preprocessing:
        data["preprocessing"] = model.inputs.preprocessing
    return data


def _in_fp8(network: nn.Module, settings: Fp8, report: Reporter) -> nn.Module:
    network = with_fp8(network, settings)
    if not (layers := sum(isinstance(module, LinearFP8) for module in network.modules())):
        raise InvalidInput("model.fp8=true would change nothing: the model has no nn.Linear layer")
    report.record(provenance={"fp8_layers": layers})
    return network


def _first_call(step: Step) -> Tensors:
    """The outputs of a copy. A buffer that it sizes to suit the input is adopted, since a device's state is static."""
    called = step.copy()
    outputs, _ = rehearse(called)
    before = dict(step.model.named_buffers())
    for name, buffer in called.model.named_buffers():
        if name not in before or before[name].shape != buffer.shape:
            owner, _, attribute = name.rpartition(".")
            if hasattr(step.model.get_submodule(owner), attribute):
                setattr(step.model.get_submodule(owner), attribute, buffer)
    return outputs


def _classes(size: int, ids: list[str] | None) -> Classes:
    if ids and len(ids) > size:
        raise InvalidInput(f"there are {len(ids)} classes, but the model has only {size} outputs")
    # A head that cannot be resized keeps its spare outputs.
    return classes_of_head(size, [*ids, *(f"unused {index}" for index in range(len(ids), size))] if ids else None)
