"""One call's gradients, against central differences of its forward pass along a few directions.

No one step suits every function: a long one meets its curvature, and a short one its rounding. So the steps are tried
in turn, and the difference between neighbouring ones is the noise.
"""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from runner.checks.gradients.calls import Call
from runner.checks.judging import NOISE_MULTIPLES, Comparison, Subject
from runner.formats import HALF_TYPES
from runner.measuring import dot, measure, norm

DIRECTIONS = 6
STEPS = (2.0**-9, 2.0**-11, 2.0**-13, 2.0**-7, 2.0**-5, 2.0**-3)  # of each element's size. The likeliest comes first
FLOOR = 1e-3
FORMAT_FLOORS = 3  # a gradient in 16 bits has been rounded several times
WIDEST_LIMIT = 0.5
JITTER = 1 / 16  # of each element, so that none ties with another
MASK = 1e4  # an element that is larger is left as it is, unless all are that large


class _Slopes(NamedTuple):
    """One number for each direction."""

    predicted: Tensor
    measured: Tensor
    resolution: float  # from rounding the outputs

    @property
    def off(self) -> Tensor:
        return self.predicted - self.measured


def compare_with_slopes(call: Call, seed: int) -> list[Comparison]:
    """One for each argument that requires a gradient. It computes in the widest type that the function takes."""
    own = [x.dtype for x in call.leaves if isinstance(x, Tensor)]
    floor = max([FLOOR, *(FORMAT_FLOORS * HALF_TYPES[each].floor for each in own if each in HALF_TYPES)])
    leaves = _widest(call, seed)
    comparisons = []
    for place in call.differentiated:
        subject = Subject("layer", f"the gradient of argument {place + 1} of {call.name}", call.module, "backward")
        argument = _Argument(call, leaves, place, seed)
        found = argument.compare(subject, floor, along_gradient=False)
        if found.passed and found.limits.l2 > 2 * floor:  # the slope along it is far larger beside the noise
            along = argument.compare(subject, floor, along_gradient=True)
            found = along if not along.passed or not found.judged else found
        comparisons.append(found)
    return comparisons


class _Argument:
    def __init__(self, call: Call, leaves: list[Any], place: int, seed: int) -> None:
        self._call, self._leaves, self._place, self._seed = call, leaves, place, seed
        self._generator = torch.Generator().manual_seed(seed)
        x = leaves[place]
        self._x = x + JITTER * _sizes(x) * self._uniform(x) * (x != 0)
        self._sizes = _sizes(self._x)
        with torch.enable_grad():
            given = _requiring_gradients(call, self._with(self._x))  # all, since a kernel's path may depend on that
            outputs = _run(call, given, seed)
            self._incoming = [self._uniform(y) for y in outputs]
            sizes = [torch.finfo(y.dtype).eps * norm(y * u) for y, u in zip(outputs, self._incoming)]
            torch.autograd.backward(outputs, [u.clone() for u in self._incoming])
        self._rounding, gradient = math.sqrt(DIRECTIONS) * math.hypot(*sizes), given[place].grad
        self._gradient = torch.zeros_like(x) if gradient is None else gradient.to_dense()

    def compare(self, subject: Subject, floor: float, *, along_gradient: bool) -> Comparison:
        state, found = self._generator.get_state(), {}
        for step in (each for each in STEPS if each >= torch.finfo(self._x.dtype).eps):
            self._generator.set_state(state)
            found[step] = slopes = self._slopes(step, along_gradient)
            if 0 < norm(slopes.measured) < math.inf and float(slopes.off.norm()) <= floor * norm(slopes.measured):
                return _comparison(subject, slopes, 0.0, floor)
        finite = [found[step] for step in sorted(found) if found[step].measured.isfinite().all()]
        if len(finite) < 2:
            return Comparison(subject, measure(torch.ones(1), torch.zeros(1)), math.inf, judged=False)
        noises = [_noise(finite, number) for number in range(len(finite))]
        # A short step can miss a part that moves in stairs. So it counts only if no other agrees far better.
        least = min(float(each.off.norm()) for each in finite)
        near = [number for number, each in enumerate(finite) if not float(each.off.norm()) > 2 * least]
        steadiest = min(near, key=noises.__getitem__)
        return _comparison(subject, finite[steadiest], noises[steadiest], floor)

    def _slopes(self, step: float, along_gradient: bool) -> _Slopes:
        predicted, measured = [], []
        for _ in range(DIRECTIONS):
            direction = self._uniform(self._x)
            direction = self._sizes * (direction.abs() * self._gradient.sign() if along_gradient else direction)
            higher, lower = self._x + step * direction, self._x - step * direction
            predicted.append(dot(self._gradient, _difference(higher, lower)))
            with torch.no_grad():
                ends = zip(self._outputs(higher), self._outputs(lower), self._incoming)
                measured.append(sum(dot(_difference(one, other), u) for one, other, u in ends))
        rises = torch.tensor([predicted, measured], dtype=torch.float64)
        return _Slopes(rises[0] / step, rises[1] / step, self._rounding / step)

    def _outputs(self, x: Tensor) -> list[Tensor]:
        return _run(self._call, self._with(x), self._seed)

    def _with(self, x: Tensor) -> list[Any]:
        return [x if at == self._place else leaf for at, leaf in enumerate(self._leaves)]

    def _uniform(self, like: Tensor) -> Tensor:
        """From 0.5 to 1.5, with either sign."""
        drawn = 2 * torch.rand(like.shape, generator=self._generator) - 1
        return (drawn + 0.5 * drawn.sign()).to(like)


def _comparison(subject: Subject, slopes: _Slopes, noise: float, floor: float) -> Comparison:
    measured = measure(slopes.predicted, slopes.measured)
    allowed = max(floor * measured.size, NOISE_MULTIPLES.l2 * noise) + (slopes.resolution if noise else 0.0)
    allowed = max(allowed, slopes.resolution if not measured.size else 0.0)
    return Comparison(subject, measured, allowed, judged=allowed < WIDEST_LIMIT * measured.size)


def _noise(slopes: list[_Slopes], number: int) -> float:
    neighbours = [slopes[each] for each in (number - 1, number + 1) if 0 <= each < len(slopes)]
    return min(float((slopes[number].off - each.off).norm()) for each in neighbours)


def _sizes(x: Tensor) -> Tensor:
    """How far each element may move. In proportion to itself, it keeps its sign and so stays in its domain."""
    sizes = x.abs().nan_to_num(0.0, 0.0, 0.0)
    if not sizes.any():
        return x.isfinite().to(x.dtype)
    return sizes * (sizes <= MASK * max(float(sizes[sizes > 0].min()), 1.0))


def _difference(one: Tensor, other: Tensor) -> Tensor:
    return torch.where(one == other, 0, one.double() - other.double())  # equal infinities too


def _requiring_gradients(call: Call, leaves: list[Any]) -> list[Any]:
    return [x.detach().requires_grad_() if at in call.differentiated else x for at, x in enumerate(leaves)]


def _run(call: Call, leaves: list[Any], seed: int) -> list[Tensor]:
    """On copies, and with the same random numbers each time."""
    gpus = sorted({x.device.index for x in leaves if isinstance(x, Tensor) and x.is_cuda})
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[each] for each in gpus)):
            generator.manual_seed(seed)
        return call.again([x.clone() if isinstance(x, Tensor) else x for x in leaves])


def _widest(call: Call, seed: int) -> list[Any]:
    """The call's arguments. A kernel may refuse another type, or read it as if it were its own."""
    expected = _run(call, call.leaves, seed)
    for leaves in _widened(call.leaves):
        try:
            with torch.enable_grad():
                outputs = _run(call, _requiring_gradients(call, leaves), seed)
                is_alike = all(measure(y.detach(), x).error < WIDEST_LIMIT for y, x in zip(outputs, expected))
                torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
        except Exception:
            continue
        if is_alike:
            return leaves
    return call.leaves


def _widened(leaves: list[Any]) -> Iterator[list[Any]]:
    for dtype in (torch.float64, torch.float32):
        narrower = [at for at, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]
        if narrower := [at for at in narrower if leaves[at].element_size() < torch.finfo(dtype).bits // 8]:
            yield [x.to(dtype) if at in narrower else x for at, x in enumerate(leaves)]
