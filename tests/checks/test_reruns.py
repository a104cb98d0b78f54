"""A gross error needs few reruns, unless a late one may be the first to explain it. Reruns show a loss's noise."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional

from runner.checks.judging import Judge, Rules, Subject, compare
from runner.checks.layers.replay import Replay
from runner.formats import FORMATS
from runner.reference.kinks import JumpFinder
from runner.reference.rounding import RERUNS, Rounding, roundings
from tests.checks.support import blamed, planted
from tests.support import TINY_RESNET, run_job

SMOOTH = Rules(FORMATS["fp32"], has_jumps=lambda: False)
OUTPUT, OTHER, GRADIENT = Subject("output", "y"), Subject("output", "z"), Subject("gradient", "w")
RIGHT = torch.linspace(1, 2, 100)


def settled(errors, rules, noises=(1e-7,) * RERUNS, **options):
    """Returns whether all tensors pass, and the number of reruns."""
    draws = iter(noises)
    actual = {subject: (RIGHT * (1 + error)).clone for subject, error in errors.items()}
    reruns = (dict.fromkeys(errors, (RIGHT * (1 + noise)).clone) for noise in draws)
    found = Judge(actual, dict.fromkeys(errors, RIGHT.clone), rules).settle(reruns, **options)
    return all(each.passed for each in found), len(noises) - len(list(draws))


@pytest.mark.parametrize(("error", "reruns"), [(2.0, 1), (0.05, 2), (0.0012, 4), (0.00015, RERUNS)])
def test_the_larger_the_error_the_fewer_the_reruns(error, reruns):
    assert settled({OUTPUT: error}, SMOOTH) == (False, reruns)


@pytest.mark.parametrize(
    ("subject", "rules"),
    [
        (OUTPUT, Rules(FORMATS["fp32"])),
        (OUTPUT, dataclasses.replace(SMOOTH, format=FORMATS["fp16"])),
        (GRADIENT, SMOOTH),
    ],
    ids=["a jump", "16 bits", "a kink"],
)
def test_the_last_rerun_may_flip_what_the_device_has_flipped(subject, rules):
    assert settled({subject: 0.2}, rules, [*[1e-7] * (RERUNS - 1), 0.2]) == (True, RERUNS)


@pytest.mark.parametrize("changes", [{"has_kinks": False}, {"has_failed": True}])
def test_a_gradient_ends_them_early_too(changes):
    assert settled({GRADIENT: 5.0}, dataclasses.replace(SMOOTH, **changes))[1] <= 2


def test_a_check_that_names_modules_settles_each_tensor():
    errors = {OUTPUT: 0.5, OTHER: 0.00015}
    assert settled(errors, SMOOTH) == (False, 2)
    assert settled(errors, SMOOTH, locating=True) == (False, RERUNS)


def has_jump(function, x):
    with JumpFinder() as finder:
        function(x)
    return finder.found


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.argmax(-1),
        lambda x: x[0, :2].max(0),
        lambda x: x.topk(2),
        lambda x: x == x.amax(),
        lambda x: x.where(x > 0, 1),
        lambda x: x.long(),
        lambda x: x.half(),
        lambda x: x.round(),
        lambda x: x.sum().item(),
        lambda x: x.div(0.3, rounding_mode="floor"),
        lambda x: functional.hardshrink(x),
        lambda x: torch.atan2(x, x),
        lambda x: torch.linalg.eigh(x @ x.T),
        lambda x: torch.fft.fft(x).sqrt(),
    ],
)
def test_a_jump_is_found(function):
    assert has_jump(function, torch.linspace(-1, 1, 16).view(4, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.max_pool2d(x.relu()[None], 2),
        lambda x: functional.hardswish(x).abs().clamp(0, 1),
        lambda x: x.masked_fill(torch.ones(4, 4).triu(1) > 0, -1e9).softmax(-1),
    ],
)
def test_a_kink_or_a_mask_is_no_jump(function):
    assert not has_jump(function, torch.linspace(-1, 1, 16).view(4, 4))


def test_a_job_reruns_only_as_far_as_its_wrong_layer(monkeypatch):
    roundings, replayed = set(), []

    def rounded(rounding, x, right=Rounding.round):
        roundings.add(rounding)
        return right(rounding, x)

    def run(replay, *arguments, right=Replay.run, **options):
        found = right(replay, *arguments, **options)
        replayed.append({tap.path for tap in found.values if not isinstance(tap, str)})
        return found

    monkeypatch.setattr(Rounding, "round", rounded)
    monkeypatch.setattr(Replay, "run", run)
    result = run_job(*TINY_RESNET, *planted("scale of an output", "layer1.0.conv1", "convolution"))
    assert blamed(result) == {("layer1.0.conv1", "forward")}
    assert 0 < len(roundings) < 2 * RERUNS
    assert any("layer4" in path for path in replayed[0])
    assert not any("layer4" in path for paths in replayed[1:] for path in paths)


def summed_one_by_one(logits):
    terms = (logits - logits[:, :1]).exp().numpy()
    return torch.from_numpy(np.cumsum(terms, 1, dtype=np.float32)[:, -1]).log().mean()


@pytest.mark.parametrize(
    ("classes", "lead", "loss", "passes"),
    [
        (3, 10, lambda logits: (logits.logsumexp(1) - logits[:, 0]).mean(), True),
        (30000, 15.5, summed_one_by_one, True),
        (3, 6, lambda logits: 1.002 * summed_one_by_one(logits), False),
        (30000, 8, lambda logits: 1.0002 * summed_one_by_one(logits), False),
    ],
)
def test_a_loss_next_to_zero_may_have_the_error_of_its_sum_and_no_more(classes, lead, loss, passes):
    logits = torch.randn(4, classes, generator=torch.Generator().manual_seed(0)) / 2
    logits[:, 0] += lead

    def observed(arithmetic):
        with arithmetic:
            return {OUTPUT: functional.cross_entropy(logits, torch.zeros(4, dtype=torch.long)).clone}

    actual, expected = {OUTPUT: loss(logits).clone}, observed(torch.no_grad())
    [found] = compare(actual, expected, map(observed, roundings(SMOOTH.format)), SMOOTH)
    assert (found.errors.l2 > 1e-4, found.judged, found.passed) == (True, True, passes)
