"""Bringing a model that a library has quantized into the plain form."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.errors import InvalidInput, raising
from runner.measuring import measure
from runner.quantization.activations import Dynamic, Quantizer, Static
from runner.quantization.layers import CODES, SCALE, ZERO_POINT, Kernels, make_quantized
from runner.quantization.operators import FLOAT8_LARGEST

# torchao's subclasses whose inner tensors are codes, scales and zero points as the plain form has them.
PLAIN_LAYOUTS = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
NAMES = {"qdata": CODES, "scale": SCALE, "zero_point": ZERO_POINT}
WEIGHTS_ALONE = 2e-3  # an error. A kernel that quantizes its input too is further from its weight's values


def unpack(model: nn.Module, *, training: bool = False) -> nn.Module:
    """In place. A model without tensor subclasses or FakeQuantize modules stays as it is."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        for name, parameter in list(module._parameters.items()):
            if hasattr(parameter, "__tensor_flatten__") and not hasattr(parameter, "device_mesh"):
                with raising(
                    InvalidInput, f"cannot read the {type(parameter).__name__} {path}.{name}".replace(" .", " ")
                ):
                    _unpack_weight(module, name, parameter)
        if path and not training and _is_fixed_fake_quantize(module):
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, _as_quantizer(module))
    return model


def _unpack_weight(layer: nn.Module, name: str, weight: Any) -> None:
    if name != "weight":
        raise ValueError("only a layer's `weight` can be quantized")
    inner, context = weight.__tensor_flatten__()
    is_plain = type(weight).__name__ in PLAIN_LAYOUTS
    attributes = {each: NAMES.get(each, f"weight_{each}") if is_plain else f"packed_{each}" for each in inner}
    if is_plain:
        bits = str(getattr(weight, "target_dtype", "int8")).rpartition("int")[2]
        own = make_quantized(layer, weight.qdata, weight.scale, _zero_point(weight), int(bits))
        own.input_format = _input_format(own, weight)
    else:
        values = weight.dequantize()
        _require_weights_alone(layer, weight, values)
        packed = sum(getattr(weight, each).numel() * getattr(weight, each).element_size() for each in inner)
        own = make_quantized(layer, values, None, None, round(8 * packed / values.numel()))
    for each, attribute in attributes.items():
        if attribute not in NAMES.values():
            layer.register_buffer(attribute, getattr(weight, each), persistent=is_plain)
    needs_gpu = getattr(own.input_format, "kind", None) == "float8"
    own.kernels = Kernels(type(weight), context, attributes, _quantize_input, ("cuda", "xpu") if needs_gpu else None)
    vars(layer).pop("extra_repr", None)  # torchao's, which holds the old weight


def _zero_point(weight: Any) -> Tensor | None:
    if weight.qdata.is_floating_point():
        return None
    zero_point = getattr(weight, "zero_point", None)
    return torch.zeros_like(weight.scale, dtype=weight.qdata.dtype) if zero_point is None else zero_point


def _input_format(layer: nn.Module, weight: Any) -> Static | Dynamic | None:
    if getattr(weight, "activation_quantization", None):
        return Dynamic(True, "asymmetric")
    if not (spec := getattr(weight, "act_quant_kwargs", None)):
        return None
    granularity, is_float = type(spec.granularity).__name__, hasattr(spec, "float8_dtype")
    if granularity not in ("PerRow", "PerTensor") or (is_float and (spec.hp_value_lb or spec.hp_value_ub)):
        raise ValueError(f"its input is quantized in a way that is not supported: {spec}")
    low, high = (-64, 63) if getattr(spec, "reduce_range", False) else (-128, 127)
    if (scale := getattr(weight, "act_quant_scale", None)) is not None:
        static = Static("input_", *((-FLOAT8_LARGEST, FLOAT8_LARGEST) if is_float else (low, high)))
        zero_point = getattr(weight, "act_quant_zero_point", None)
        static.attach(layer, scale, torch.zeros(()) if zero_point is None and not is_float else zero_point)
        return static
    return Dynamic(granularity == "PerRow", "float8" if is_float else spec.mapping_type.name.lower(), low, high)


def _quantize_input(weight: Any, x: Tensor) -> Tensor:
    """With the functions that torchao's kernels call, so that these are the codes that they get."""
    if getattr(weight, "activation_quantization", None):
        from torchao.quantization.quantize_.workflows.intx import intx_unpacked_to_int8_tensor as intx

        return intx._apply_int8_act_asym_per_token_quant_dequant(x)
    from torchao.quantization.quantize_.common import _choose_quant_func_and_quantize_tensor

    if getattr(weight, "act_pre_scale", None) is not None:
        x = x * weight.act_pre_scale
    static = getattr(weight, "act_quant_scale", None), getattr(weight, "act_quant_zero_point", None)
    return _choose_quant_func_and_quantize_tensor(x, weight.act_quant_kwargs, *static).dequantize()


def _require_weights_alone(layer: nn.Module, weight: Tensor, values: Tensor) -> None:
    if isinstance(layer, nn.Linear):
        x = torch.randn(4, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight.device, weight.dtype)
        limit = max(WEIGHTS_ALONE, 2 * torch.finfo(weight.dtype).eps)
        if measure(functional.linear(x, weight), functional.linear(x.float(), values.float())).error > limit:
            raise ValueError("its kernel is not a product with its dequantized values, and its format is not known")


def _is_fixed_fake_quantize(module: Any) -> bool:
    """As torch.ao's and torchao's are after calibration. One that still observes changes its scale in each call."""
    is_one = all(hasattr(module, name) for name in ("fake_quant_enabled", "observer_enabled", "scale", "zero_point"))
    if not (is_one and module.fake_quant_enabled[0]) or module.observer_enabled[0]:
        return False
    return bool(module.quant_max - module.quant_min < 2**8 and not module.zero_point.is_floating_point())


def _as_quantizer(module: Any) -> Quantizer:
    axis = module.ch_axis if module.is_per_channel else None
    return Quantizer(Static("", module.quant_min, module.quant_max, axis), module.scale, module.zero_point)
