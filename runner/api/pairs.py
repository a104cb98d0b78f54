"""`runner.check(candidate, sample, reference=original)` without an optimizer."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from runner.api.checked import Checked
from runner.checks import pair
from runner.checks.log import CheckLog
from runner.checks.pair.probing import Pair
from runner.checks.pair.sides import Arguments
from runner.devices.pytorch.backends import never_giving_up
from runner.errors import DeviceUnavailable, InvalidInput, describe, listing
from runner.host.marks import marked_like
from runner.modes.run import opened
from runner.protocol.events import Reporter
from runner.protocol.job import Job
from runner.protocol.result import Check, Evidence, Provenance, missing_comparisons
from runner.step import Tensors

log = logging.getLogger(__name__)


def as_arguments(sample: Any, reference: Callable[..., Any]) -> Arguments:
    """A mapping holds keywords, a tuple or a list positional arguments, and anything else is the only argument."""
    keywords = dict(sample) if isinstance(sample, Mapping) else {}
    positional = () if keywords else tuple(sample) if isinstance(sample, list | tuple) else (sample,)
    titles = _parameter_names(reference, len(positional))
    paths, structure = tree_flatten_with_path((positional, keywords))
    names, leaves = [_name(path, titles) for path, _ in paths], [x for _, x in paths]
    given = {name: x for name, x in zip(names, leaves, strict=True) if isinstance(x, Tensor)}
    if any(x.is_nested and x.layout != torch.jagged for x in given.values()):
        raise InvalidInput("a nested tensor must have the layout torch.jagged")

    def rebuilt(tensors: Tensors) -> tuple[Sequence[Any], Mapping[str, Any]]:
        own = (_like(x, tensors[name]) if name in given else x for name, x in zip(names, leaves, strict=True))
        return tree_unflatten(list(own), structure)

    tensors = {name: (x.values() if x.is_nested else x).detach() for name, x in given.items()}
    tensors = {name: x.clone() if x.is_inference() else x for name, x in tensors.items()}
    tensors = {name: x if given[name].is_nested else marked_like(x, given[name]) for name, x in tensors.items()}
    return Arguments(tensors, [name for name, x in given.items() if x.requires_grad], rebuilt)


def as_callee(given: Callable[..., Any]) -> Callable[..., Any]:
    """A module's `forward` stands for that module, which is then copied like any other."""
    owner = getattr(given, "__self__", None)
    return owner if isinstance(owner, nn.Module) and given == owner.forward else given


def check_pair(given: Pair, job: Job, *, hard_inputs: bool) -> Checked:
    """A fault of the caller's input, or a missing device, is raised. Any other error is the candidate's failure."""
    report, folder = Reporter(lambda event: None), Path(job.folder)
    checks, fallbacks = CheckLog(report, folder, job.mode.name), []
    try:
        with opened(given.device, report), never_giving_up() if given.others else nullcontext():
            tolerance = job.mode.tolerance
            fallbacks = pair.check(given, checks, folder, seed=job.seed, tolerance=tolerance, hard_inputs=hard_inputs)
        if fallbacks and not job.allow_fallback:
            checks.record("no_fallback", Check(False, reason=f"this does not run on the device: {listing(fallbacks)}"))
        missing = [f"{name} was not run, since {x.reason}" for name, x in missing_comparisons(checks.checks).items()]
        message = checks.failure() or next(iter(missing), None)
    except (InvalidInput, DeviceUnavailable):
        raise
    except Exception as error:
        log.info("The check stopped", exc_info=True)
        message = describe(error)
    evidence: Evidence = "ran" if message else "matched"
    provenance = Provenance(fallbacks=fallbacks or None)
    return Checked(not message, evidence, message, checks.checks, checks.rows(), None, provenance)


def _name(path: Any, titles: list[str]) -> str:
    """`path` leads into the pair of the positional arguments and the keywords."""
    _, argument, *within = path
    return (titles[argument.idx] if titles else str(argument.key)) + keystr(tuple(within))


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    names = [f"argument {number + 1}" for number in range(count)]
    with suppress(TypeError, ValueError):  # one of torch's own has no signature
        parameters = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
        named = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names[: len(named)] = named[:count]
    return names


def _like(given: Any, values: Tensor) -> Tensor:
    if not given.is_nested:
        return values
    offsets, lengths = (x if x is None else x.to(values.device) for x in (given.offsets(), given.lengths()))
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=given._ragged_idx)
