"""From a job's model and data to the step that a device is given."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path

import numpy as np
from torch import nn

from runner.checks.reference import rehearse
from runner.checks.waking import wake
from runner.data import DataRequest, Dataset, Feed
from runner.dispatch import instantiate
from runner.errors import InvalidInput
from runner.events import Reporter
from runner.fp8 import LinearFP8, with_fp8
from runner.job import Fp8, Job
from runner.model import Classifier, Model
from runner.modes.trial import Classes, Workload
from runner.step import Step, Tensors
from runner.weights import fingerprint, read_weights
from runner.worker.classes import classes_of_head, labels_for_head
from runner.worker.initial_weights import build_network, seed_everything

log = logging.getLogger(__name__)

DEFAULT_STEPS = 12


def prepare(job: Job, report: Reporter) -> Workload:
    training = job.mode.name == "train"
    report.stage("setup", "Loading the model")
    seed_everything(job.seed)
    model = instantiate(job.model, Model)
    checkpoint = model.adapt(read_weights(Path(job.weights.checkpoint))) if job.weights.checkpoint else None

    report.stage("data", "Reading the data")
    feed = _open_feed(job, model, training)
    dataset = feed.dataset

    report.stage("setup", "Loading the weights")
    ids = checkpoint.classes if checkpoint else None
    # Training on classes gives the head one output for each of them.
    new_head = training and bool(dataset.classes)
    ids = list(dataset.classes) if new_head else ids
    network, source = build_network(job, model, len(ids) if ids else model.num_classes, checkpoint, new_head=new_head)
    weights = {"source": source, "sha256": fingerprint(network.state_dict())}
    if job.fp8:
        network = _in_fp8(network, job.fp8, report)

    report.stage("data", "Reading the first batch")
    classifier = model.inputs.of_classifier
    module, root = (Classifier(network), "network") if classifier else (network, "")
    step = Step(
        module, feed.first_batch(), seed=job.seed, root=root, micro_batches=job.micro_batches, replicas=job.replicas
    )
    # A classifier has no labels yet; any other model may return its loss in training mode alone.
    outputs = _first_call(dataclasses.replace(step, optimizer=job.optimizer) if training and not classifier else step)
    classes = _classes(outputs["logits"].shape[1], ids) if classifier else None
    if classes:
        feed = _labelled(job, feed, classes)
        step = dataclasses.replace(step, sample=feed.with_labels(step.sample, next(feed.indices())))
    elif model.inputs.text and not training:
        words = [*dataset.vocabulary, *map(str, range(len(dataset.vocabulary), model.inputs.text.vocabulary_size))]
        classes = Classes.named(words)
    if woken := not training and source == "random":
        wake(step)

    repeat_batch = _repeats_batch(job, dataset)
    steps = _count_steps(job, feed, repeat_batch)
    if training:
        step = dataclasses.replace(
            step,
            optimizer=job.optimizer,
            schedule=job.optimizer.schedule(steps),
            device_iterations=job.mode.device_iterations,
        )
    evaluation = _evaluation(job, model, feed, classes) if training else None
    if job.mode.min_accuracy is not None and not (evaluation if training else feed.labels or _has_answers(step)):
        raise InvalidInput("mode.min_accuracy needs a classifier, and data in folders of its classes")

    data = {"source": dataset.description, "examples": len(dataset), "batch_size": feed.batch_size}
    data["first_batch_sha256"] = fingerprint(step.sample)
    if evaluation:
        data["evaluated_on"] = evaluation.dataset.description
    if model.inputs.preprocessing:
        data["preprocessing"] = model.inputs.preprocessing
    report.record(provenance={"weights": {**weights, "woken": woken}, "data": data, "seed": job.seed})
    return Workload(step, feed, steps, repeat_batch, model, classes, evaluation)


def _in_fp8(network: nn.Module, settings: Fp8, report: Reporter) -> nn.Module:
    network = with_fp8(network, settings)
    if not (layers := sum(isinstance(module, LinearFP8) for module in network.modules())):
        raise InvalidInput("model.fp8=true would change nothing: the model has no nn.Linear layer")
    report.record(provenance={"fp8_layers": layers})
    return network


def _open_feed(job: Job, model: Model, training: bool, batch_size: int | None = None) -> Feed:
    different_batches = job.mode.steps or DEFAULT_STEPS if job.mode.repeat_batch is False or job.mode.epochs else 1
    size = batch_size or job.batch_size * (job.micro_batches if training else 1)
    request = DataRequest(model.inputs, training, size, different_batches, job.seed)
    dataset = instantiate(job.data, Dataset, request)
    if not len(dataset):
        raise InvalidInput(f"there are no examples in {dataset.description}")
    size = dataset.batch_size or size
    if training and size % job.micro_batches:
        raise InvalidInput(f"the model's own batch of {size} does not divide into {job.micro_batches} micro-batches")
    if training and len(dataset) < size:
        log.warning(f"With {len(dataset)} examples and batches of {size}, each batch holds some of them twice.")
    return Feed(dataset, size, training=training, seed=job.seed, workers=job.data_workers)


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


def _labelled(job: Job, feed: Feed, classes: Classes) -> Feed:
    labels = labels_for_head(feed.dataset, classes)
    if feed.training and labels is None:
        if not _repeats_batch(job, feed.dataset) and not feed.dataset.repeat_batch:
            raise InvalidInput(
                f"training needs a folder for each class in {feed.dataset.description}; "
                "mode.repeat_batch=true trains on one batch with arbitrary labels instead"
            )
        # Arbitrary, and as different as the head allows, so that samples cannot stand in for each other.
        labels = np.resize(np.random.RandomState(job.seed).permutation(len(classes.ids)), len(feed.dataset)).tolist()
    return dataclasses.replace(feed, labels=labels)


def _repeats_batch(job: Job, dataset: Dataset) -> bool:
    if job.mode.repeat_batch is None:
        return dataset.repeat_batch and not job.mode.epochs
    return job.mode.repeat_batch


def _has_answers(step: Step) -> bool:
    return "masked_lm_ids" in step.sample and bool(step.sample["masked_lm_ids"].any())


def _count_steps(job: Job, feed: Feed, repeat_batch: bool) -> int:
    if feed.training and job.mode.epochs:
        return feed.batches_in(job.mode.epochs)
    return job.mode.steps or (DEFAULT_STEPS if feed.training or repeat_batch else feed.batches_in(1))


def _evaluation(job: Job, model: Model, feed: Feed, classes: Classes | None) -> Feed | None:
    if not (classes and feed.dataset.labels is not None and (job.mode.epochs or job.mode.min_accuracy is not None)):
        return None
    held_out = _open_feed(job, model, False, job.mode.eval_batch_size)
    labels = labels_for_head(held_out.dataset, classes)
    if held_out.dataset.description == feed.dataset.description:
        log.warning(
            "Accuracy is measured on the training data. Put the classes under train/ and val/ to hold some out."
        )
    return None if labels is None else dataclasses.replace(held_out, labels=labels)
