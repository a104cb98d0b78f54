import functools

import torch
import triton
import triton.language as tl

import runner


@triton.jit
def _softmax(source, target, width, padding, block: tl.constexpr):
    columns = tl.arange(0, block)
    places = tl.program_id(0) * width + columns
    x = tl.load(source + places, mask=columns < width, other=padding)
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(target + places, powers / tl.sum(powers, 0), mask=columns < width)


def softmax(x, padding=-float("inf")):
    """Any other padding adds the tail of the block to each row's sum."""
    target = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _softmax[(len(x),)](x.contiguous(), target, x.shape[1], padding, triton.next_power_of_2(x.shape[1]))
    return target


def plain(x):
    return x.softmax(-1)


def test_right():
    assert runner.check(softmax, torch.randn(8, 1023), reference=plain)


def test_wrong_tail():
    assert runner.check(functools.partial(softmax, padding=0.0), torch.randn(8, 1023), reference=plain)
