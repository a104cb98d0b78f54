"""`model.quantize`: torchao or a user's function chooses the codes and scales, and both sides get them."""

from __future__ import annotations

import dataclasses
import itertools
from contextlib import contextmanager
from typing import Any, Callable, Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from runner.errors import DeviceUnavailable, InvalidInput, raising, suggest
from runner.host.imports import resolve
from runner.quantization.activations import Dynamic
from runner.quantization.layers import make_quantized, quantized_layers
from runner.quantization.unpacking import unpack
from runner.reference import Reference
from runner.reference.footprint import footprint
from runner.workload.base import Workload
from runner.workload.quantizing import static
from runner.workload.quantizing.library import by_channel, import_torchao
from runner.workload.transform import around

RECIPES = ("int8", "int8_weights", "int4_weights", "fp8")
GROUP = 32  # weights of 4 bits that share a scale
CALIBRATION_EXAMPLES = 128


def quantized(work: Workload, recipe: str | Callable[..., Any]) -> Workload:
    if work.step.training:
        raise InvalidInput("model.quantize is for inference and generation; model.fp8=true trains in FP8")
    unquantized, step = work.step, work.step.shared()
    if recipe == "int8" and any(isinstance(each, nn.Conv2d) for each in step.model.modules()):
        batches = min(work.feed.batches_in(1), -(-CALIBRATION_EXAMPLES // work.feed.batch_size))
        unquantized = static.with_norms_folded(unquantized)
        step = static.calibrated(unquantized, itertools.islice(work.feed.source().open(), batches))
    elif recipe in RECIPES:
        _apply_recipe(step.model, str(recipe))
    else:
        with _noting_changes(step.model, unquantized.model):
            step = around(step, _apply_function(step.model, recipe))
    if not any(quantized_layers(step.model)) and footprint(Reference(step)) == footprint(Reference(unquantized)):
        raise InvalidInput(
            f"model.quantize={getattr(recipe, '__name__', recipe)} finds nothing to quantize in this model"
        )
    return dataclasses.replace(work, step=step, unquantized=unquantized)


def _apply_recipe(model: nn.Module, recipe: str) -> None:
    torchao = import_torchao("quantization")
    configs = {
        "int8": torchao.Int8DynamicActivationInt8WeightConfig,
        "int8_weights": torchao.Int8WeightOnlyConfig,
        "int4_weights": lambda: torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(GROUP)),  # type: ignore[attr-defined]
        "fp8": lambda: torchao.Float8DynamicActivationFloat8WeightConfig(granularity=torchao.PerRow()),
    }
    # torchao makes a model with FP8 kernels only on a machine that can run them.
    emulates = recipe == "fp8" and not import_torchao("utils").is_sm_at_least_89()
    config = torchao.Float8WeightOnlyConfig() if emulates else configs[recipe]()
    if hasattr(config, "set_inductor_config"):  # which would change torch's settings, and turn TF32 on
        config.set_inductor_config = False

    def fits(module: nn.Module, path: str) -> bool:
        if not isinstance(module, nn.Linear) or type(module).__name__ == "NonDynamicallyQuantizableLinear":
            return False
        return recipe != "int4_weights" or module.in_features % GROUP == 0

    torchao.quantize_(nn.Sequential(model), config, fits)
    unpack(model)
    if emulates:
        for _, layer in quantized_layers(model):
            layer.input_format, layer.kernels = Dynamic(True, "float8"), None
    if recipe.endswith("_weights"):  # with one scale for each channel, 4 bits would ruin a convolution
        for conv in [each for each in model.modules() if type(each) is nn.Conv2d]:
            make_quantized(conv, *by_channel(conv.weight, 8), 8)


@contextmanager
def _noting_changes(model: nn.Module, original: nn.Module) -> Iterator[None]:
    """Marks each layer whose last float weight is not the original's. Its codes need not fit the original's."""
    last = {module: module._parameters.get("weight") for module in model.modules()}
    first = dict(zip(model.modules(), (module._parameters.get("weight") for module in original.modules())))

    def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if name == "weight" and type(parameter) is nn.Parameter:
            last[module] = parameter

    with register_module_parameter_registration_hook(note):
        yield
    for _, layer in quantized_layers(model):
        before, after = first.get(layer), last.get(layer)
        if type(before) is nn.Parameter and type(after) is nn.Parameter:
            layer.was_changed = not torch.equal(before, after.to(before.device))


def _apply_function(model: nn.Module, recipe: str | Callable[..., Any]) -> nn.Module:
    if isinstance(recipe, str) and "." not in recipe:
        raise InvalidInput(f"model.quantize={recipe} is neither a recipe nor a dotted path. {suggest(recipe, RECIPES)}")
    function = resolve(recipe, DeviceUnavailable) if isinstance(recipe, str) else recipe
    with raising(InvalidInput, "the function of model.quantize fails"), torch.no_grad():
        returned = function(model)
    if not (returned is None or isinstance(returned, nn.Module)):
        raise InvalidInput(f"model.quantize must return a module or None, but returns a {type(returned).__name__}")
    return unpack(model if returned is None else returned)
