"""Giving a Workload its further shapes: those of `mode.shapes`, and a caller's other samples."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np
import torch

from runner.checks.shapes import naming, require_same_tensors
from runner.devices.base import Device
from runner.errors import InvalidInput, listing
from runner.host.marks import marked_axes
from runner.protocol.shapes import Resize, Shapes
from runner.reference import Reference
from runner.step import Tensors, signature
from runner.workload.base import Workload
from runner.workload.fitting import require_batch_fits, require_pass_fits
from runner.workload.resizing import resized

log = logging.getLogger(__name__)


def with_shapes(work: Workload, shapes: Shapes, device: Device) -> Workload:
    """A shape that the model itself does not take is refused here, so that no device is blamed for it."""
    samples = dict(work.other_samples)
    for resize in shapes.resizes():
        with naming(str(resize)):
            sample = _sample_for(work, resize)
        if signature(sample) != signature(work.step.sample):
            samples[str(resize)] = sample
    for title, sample in samples.items():
        with naming(title):
            require_same_tensors(sample, work.step.sample)
            _require_whole_parts(sample, work.step.micro_batches)
            _require_accepted(work.at(sample).reference)
    marked = [key for key, x in work.step.sample.items() if marked_axes(x)]
    is_dynamic = device.is_dynamic_for(work.step.sample, others_follow=bool(samples))
    if marked and not is_dynamic:
        log.warning(f"This device has static shapes, so marking {listing(marked)} as dynamic has no effect.")
    step = dataclasses.replace(work.step, takes_any_shape=is_dynamic)
    return dataclasses.replace(work, step=step, other_samples=samples)


def _sample_for(work: Workload, resize: Resize) -> Tensors:
    step = work.step
    if resize.dimension == "batch":  # which counts the rows of one micro-batch, as `batch_size` does
        resize = resize._replace(lengths=(resize.lengths[0] * step.micro_batches,))
    task = work.task.at_length(*resize.lengths) if resize.dimension == "length" else None
    if task is None:
        return work.task.finish_batch(resized(step.sample, resize))
    generator, rows = np.random.RandomState([step.seed, *resize.lengths]), work.feed.batch_size
    require_batch_fits(first := task.full_example(generator), rows)
    examples = [first, *(task.synthetic_example(generator) for _ in range(rows - 1))]
    return task.finish_batch({**step.sample, **{key: torch.stack([each[key] for each in examples]) for key in first}})


def _require_whole_parts(sample: Tensors, count: int) -> None:
    if uneven := [key for key, x in sample.items() if x.ndim and len(x) % count]:
        raise InvalidInput(f"the rows of {listing(uneven)} do not divide into {count} micro-batches")


def _require_accepted(reference: Reference) -> None:
    require_pass_fits(reference.step)
    reference.validate(called := reference.copy())
    before = signature(reference.step.buffers())
    if changed := [name for name, kind in signature(called.buffers()).items() if before.get(name) != kind]:
        raise InvalidInput(
            f"the model resizes its buffer {listing(changed)}, but a device's state has fixed shapes. "
            "If the buffer only grows, make the largest shape the job's own"
        )
