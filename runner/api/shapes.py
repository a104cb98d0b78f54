"""The keywords `shapes` and `other_samples` of `runner.check`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from runner.api.arguments import as_batch
from runner.api.pairs import as_arguments
from runner.checks.pair.sides import Arguments
from runner.checks.shapes import naming, require_same_tensors
from runner.devices.base import Device
from runner.devices.casting import widened_batch
from runner.devices.pytorch.places import HOST
from runner.errors import InvalidInput, listing
from runner.host.layouts import copy_together
from runner.protocol.shapes import Shapes
from runner.step import signature
from runner.workload.base import Workload
from runner.workload.resizing import resized


def as_shapes(given: Mapping[str, Any] | None) -> Shapes:
    if given is None:
        return Shapes()
    if not (isinstance(given, Mapping) and given.keys() <= vars(Shapes()).keys()):
        raise InvalidInput('shapes takes the keys batch, length and size, as in shapes={"batch": [1, 3]}')
    (shapes := Shapes(**given)).resizes()
    return shapes


def titled(other_samples: Sequence[Any] | None) -> dict[str, Any]:
    if not (other_samples is None or isinstance(other_samples, list | tuple)):
        raise InvalidInput("other_samples must be a list of samples, each in the form of the first")
    return {f"other sample {number}": sample for number, sample in enumerate(other_samples or (), start=1)}


def with_other_samples(work: Workload, samples: Mapping[str, Any], device: Device) -> Workload:
    batches = {}
    for title, sample in samples.items():
        with naming(title):
            batches[title] = widened_batch(copy_together(as_batch(sample), HOST), device.lacks_dtypes)
    return dataclasses.replace(work, other_samples=batches)


def other_arguments(
    own: Arguments, samples: Mapping[str, Any], shapes: Shapes, reference: Callable[..., Any]
) -> dict[str, Arguments]:
    found = {}
    for title, sample in samples.items():
        with naming(title):
            other = as_arguments(sample, reference)
            require_same_tensors(other.tensors, own.tensors)
            if differing := set(other.differentiated) ^ set(own.differentiated):
                raise InvalidInput(f"{listing(differing)} requires a gradient in only one of the samples")
        found[title] = dataclasses.replace(other, tensors={name: other.tensors[name] for name in own.tensors})
    for resize in shapes.resizes():
        with naming(str(resize)):
            tensors = resized(own.tensors, resize)
        if signature(tensors) != signature(own.tensors):
            found[str(resize)] = dataclasses.replace(own, tensors=tensors)
    return found
