"""A job's data as batches, with the labels that its model's head takes, and the number of steps that follows."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path

import numpy as np
import torch

from runner.data import DataRequest, Dataset, Feed
from runner.errors import InvalidInput, listing
from runner.host.imports import instantiate
from runner.host.seeding import seeded
from runner.model import InputSpec
from runner.protocol.job import Job
from runner.storage.checkpoint import IN_BLOCKS, read_checkpoint
from runner.tasks.base import Classes
from runner.tasks.classification import labels_for_head
from runner.workload.fitting import require_batch_fits

log = logging.getLogger(__name__)

DEFAULT_STEPS = 12
MOST_EXAMPLES = 10**8  # each has a label and a place in the shuffled order


def open_feed(job: Job, inputs: InputSpec, training: bool, batch_size: int | None = None, first_step: int = 0) -> Feed:
    is_stream = job.mode.repeat_batch is False or job.mode.epochs
    different_batches = (job.mode.steps or DEFAULT_STEPS) if is_stream else 1
    size = batch_size or job.batch_size * (job.micro_batches if training else 1)
    require_batch_fits({"input": torch.empty(inputs.shape, device="meta")}, size)
    in_blocks = True
    if training and job.mode.resume:
        resumed = read_checkpoint(Path(job.mode.resume).expanduser(), with_tensors=False)
        first_step, in_blocks = max(first_step, resumed.state.step), resumed.settings.get(IN_BLOCKS, False)
    batches = _most_batches(job, training)
    examples = batches and (first_step + batches) * size
    request = DataRequest(inputs, training, size, different_batches, job.seed, job.skip_damaged, examples, in_blocks)
    dataset = instantiate(job.data, Dataset, request)
    if training and dataset.repeat_batch and size * different_batches > MOST_EXAMPLES:
        raise InvalidInput(f"mode.steps times the batch's size is above {MOST_EXAMPLES:,}, the limit for made-up data")
    if dataset.skipped:
        log.warning(
            f"{len(dataset.skipped)} of {len(dataset) + len(dataset.skipped)} files in {dataset.description} are left "
            f"out, and count in no accuracy: {listing(dataset.skipped, shown=3)}"
        )
    if not len(dataset):
        raise InvalidInput(f"there are no examples in {dataset.description}")
    if not dataset.batch_size:
        with seeded(job.seed):  # so that this leaves the job's random numbers alone
            require_batch_fits(dataset.example(0), size)
    size = dataset.batch_size or size
    if training and size % job.micro_batches:
        raise InvalidInput(f"the model's own batch of {size} does not divide into {job.micro_batches} micro-batches")
    if training and len(dataset) < size:
        log.warning(f"With {len(dataset)} examples and batches of {size}, each batch holds some of them twice.")
    return Feed(dataset, size, training=training, seed=job.seed, workers=job.data_workers, in_blocks=in_blocks)


def _most_batches(job: Job, training: bool) -> int | None:
    """How many batches the job can read. None stands for whole passes."""
    mode = job.mode
    if mode.epochs:
        return None
    if training:  # a device that takes several steps at once rounds them up, and the checks take two such runs
        return max(mode.steps or DEFAULT_STEPS, mode.compare_steps or 0) + 2 * mode.device_iterations
    if mode.name == "compile":
        return 1
    return mode.steps if mode.name == "infer" and not mode.repeat_batch else None


def with_labels(job: Job, feed: Feed, classes: Classes) -> Feed:
    labels = labels_for_head(feed.dataset, classes)
    if feed.training and labels is None:
        if not repeats_batch(job, feed.dataset) and not feed.dataset.repeat_batch:
            raise InvalidInput(
                f"training needs a folder for each class in {feed.dataset.description}, data.labels for images, "
                "or a column headed 'label' for texts; "
                "mode.repeat_batch=true trains on one batch with arbitrary labels instead"
            )
        # Arbitrary, and as different as the head allows, so that samples cannot stand in for each other.
        labels = np.resize(np.random.RandomState(job.seed).permutation(len(classes.ids)), len(feed.dataset)).tolist()
    return dataclasses.replace(feed, labels=labels)


def repeats_batch(job: Job, dataset: Dataset) -> bool:
    if job.mode.repeat_batch is None:
        return dataset.repeat_batch and not job.mode.epochs
    return job.mode.repeat_batch


def count_steps(job: Job, feed: Feed, repeat_batch: bool) -> int:
    if not feed.training:
        return job.mode.steps or (DEFAULT_STEPS if repeat_batch else feed.batches_in(1))
    if job.mode.steps and not job.mode.epochs:
        return job.mode.steps
    steps, at_once = feed.batches_in(job.mode.epochs) if job.mode.epochs else DEFAULT_STEPS, job.mode.device_iterations
    return -(-steps // at_once) * at_once


def evaluation_feed(job: Job, inputs: InputSpec, feed: Feed, classes: Classes) -> Feed | None:
    """The data on which to measure the accuracy after training, if the job asks for that."""
    asked = job.mode.epochs or job.mode.eval_every or job.mode.min_accuracy is not None
    if not asked or not feed.training or feed.dataset.labels is None:
        return None
    if not job.model:
        advice = "name the model with model=, or run an executable for inference with the trained weights"
        if job.mode.min_accuracy is not None:
            raise InvalidInput(f"mode.min_accuracy needs a program for inference, which this file is not: {advice}")
        log.warning(f"There is no evaluation after training: {advice}.")
        return None
    held_out = open_feed(job, inputs, False, job.mode.eval_batch_size)
    labels = labels_for_head(held_out.dataset, classes)
    if held_out.dataset.description == feed.dataset.description:
        if job.mode.min_accuracy is not None:
            raise InvalidInput(
                f"mode.min_accuracy would be measured on the training data, {feed.dataset.description}. "
                "Hold some out, in train/ and val/"
            )
        log.warning("Accuracy is measured on the training data. To hold some out, use the folders train/ and val/.")
    if held_out.dataset.labels is None:
        log.warning(f"There is no evaluation after training: {held_out.dataset.description} has no folders of classes.")
    return None if labels is None else dataclasses.replace(held_out, labels=labels)
