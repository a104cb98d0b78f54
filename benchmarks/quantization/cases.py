"""The faults, and the correct runs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.quantization import edits, quantizers
from benchmarks.quantization.device import with_fault
from benchmarks.quantization.edits import DEQUANTIZE, QUANTIZE
from runner.host.machine import lacks_vnni

SCALE, SHARED, ZERO_POINT = "a scale 2% off", "a shared scale", "a zero point off by one"
AXIS, ROUNDING, NIBBLES = "the wrong axis", "the wrong rounding mode", "swapped nibbles"
SATURATING = "a saturating accumulator"
RECIPES = ("cnn", "int8", "int8_weights", "int4_weights", "fp8")  # the first is `int8` on the CNN
DEVICES = ("cpu", "onnxruntime", "openvino")
SIZES = (0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)  # of a scale's error

# The kind, what is wrong, the edit, and each place as recipe:layer.
OF_DEVICES: list[tuple[str, str, Any, str]] = [
    (SCALE, "weight", edits.weight_scale, "cnn:stem cnn:conv2 int8:key int8_weights:up int4_weights:down fp8:value"),
    (SCALE, "one channel of a weight", edits.one_channels_scale, "cnn:conv1 int8:mix int4_weights:query"),
    (SCALE, "codes of the input", edits.input_scale, "cnn:stem int8:down fp8:up"),
    (SCALE, "output", edits.output_scale, "cnn:relu2 cnn:conv2"),
    (SCALE, "range of the input", edits.measured_range, "int8:head fp8:mix"),
    (SHARED, "weight, with conv1", partial(edits.shared_weight_scale, other="conv1"), "cnn:conv2"),
    (
        SHARED,
        "weight, with query",
        partial(edits.shared_weight_scale, other="query"),
        "int8:key int4_weights:mix fp8:key",
    ),
    (SHARED, "output, with relu1", partial(edits.shared_output_scale, other="relu1"), "cnn:relu2 cnn:relu3"),
    (ZERO_POINT, "weight", edits.weight_zero_point, "cnn:down int8:value int8_weights:head int4_weights:up"),
    (ZERO_POINT, "making codes", partial(edits.zero_point_of_codes, operator=QUANTIZE), "cnn:relu1 int8:query"),
    (ZERO_POINT, "reading codes", partial(edits.zero_point_of_codes, operator=DEQUANTIZE), "cnn:stem cnn:relu3"),
    (AXIS, "weight", edits.weight_axis, "cnn:conv1 int8_weights:value fp8:mix"),
    (AXIS, "blocks of a weight", edits.block_axis, "int4_weights:up"),
    (AXIS, "range of the input", edits.range_axis, "int8:up fp8:down"),
    (ROUNDING, "down", edits.rounding, "cnn:relu2 cnn:stem int8:value"),
    (ROUNDING, "towards zero", partial(edits.rounding, to_zero=True), "cnn:conv2 int8:down"),
    (NIBBLES, "weight", edits.swapped_nibbles, "int4_weights:key int4_weights:head"),
    (NIBBLES, "one row of a weight", partial(edits.swapped_nibbles, rows=1), "int4_weights:down"),
    (SATURATING, "16 bits", partial(edits.saturating, bits=16), "cnn:conv1 cnn:down int8:query"),
    (SATURATING, "17 bits", partial(edits.saturating, bits=17), "cnn:conv2 int8:up"),
]
OF_QUANTIZERS: list[tuple[str, str, Any, str]] = [
    (SCALE, "weight", quantizers.scale, "int8_weights:up int4_weights:down fp8:mix"),
    (SHARED, "weight, with query", quantizers.scale_of_query, "int8_weights:key int4_weights:value"),
    (ZERO_POINT, "weight", quantizers.zero_point, "int8_weights:head int4_weights:mix"),
    (AXIS, "weight", quantizers.axis, "int8_weights:value"),
    (ROUNDING, "down", quantizers.rounded_down, "int8_weights:down"),
    (ROUNDING, "towards zero", quantizers.rounded_to_zero, "int4_weights:up"),
    (NIBBLES, "weight", quantizers.swapped_nibbles, "int4_weights:query"),
]


@dataclass(frozen=True)
class Case:
    name: str
    recipe: str
    device: Any = "onnxruntime"
    function: Any = None  # a user's, in place of the recipe
    kind: str = ""  # of its fault
    layer: str = ""
    seed: int = 0

    @property
    def model(self) -> str:
        return "cnn" if self.recipe == "cnn" else "transformer"

    @property
    def quantize(self) -> Any:
        return self.function or self.recipe.replace("cnn", "int8")


def faulty() -> Iterator[Case]:
    for kind, what, edit, places in OF_DEVICES:
        for recipe, layer in _split(places):
            name = f"device, {kind} ({what}), {recipe}:{layer}"
            yield Case(name, recipe, with_fault(edit, layer), kind=kind, layer=layer)
    for kind, what, mistake, places in OF_QUANTIZERS:
        for recipe, layer in _split(places):
            name = f"quantizer, {kind} ({what}), {recipe}:{layer}"
            yield Case(name, recipe, function=quantizers.quantizer(recipe, mistake, layer), kind=kind, layer=layer)


def correct(seeds: int) -> Iterator[Case]:
    for seed in range(seeds):
        for recipe, device in itertools.product(RECIPES, DEVICES):
            if (recipe, device) == ("cnn", "openvino") and lacks_vnni():
                continue  # its sums really saturate there, and it has no option against that
            yield Case(f"correct, {recipe} on {device} #{seed}", recipe, device, seed=seed)
        for recipe in ("int8_weights", "int4_weights", "fp8"):
            yield Case(
                f"correct, {recipe} by a function #{seed}", recipe, function=quantizers.quantizer(recipe), seed=seed
            )


def in_the_job_alone(recipe: str, layer: str) -> Iterator[tuple[float, Case]]:
    """A weight's scale that is ever further off, in a program whose layers no check can see."""
    for size in SIZES:
        device = with_fault(partial(edits.weight_scale, factor=1 + size), layer, in_checks=False)
        yield size, Case(f"job alone, {recipe}:{layer}, {size:.2%}", recipe, device, kind=SCALE, layer=layer)


def _split(places: str) -> list[list[str]]:
    return [place.split(":") for place in places.split()]
