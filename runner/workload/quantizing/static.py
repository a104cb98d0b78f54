"""`int8` for a network of convolutions: fixed scales, at the tensors where runtimes expect them.

A runtime makes an integer kernel of a convolution only if its input and its output are both quantized, and if no
BatchNorm follows it. torchao's own flow for that returns a flat graph, in which no check could name a layer.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Iterable, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from runner.checks.layers.hooks import TapId
from runner.checks.layers.taps import Key, Nodes, find_taps
from runner.measuring import measure
from runner.quantization.activations import Static
from runner.quantization.layers import make_quantized
from runner.reference import Reference
from runner.step import Step, Tensors
from runner.workload.quantizing.library import as_sum_codes, by_channel, new_observer

FOLDING_ERROR = 1e-3  # beyond it, some BatchNorm's class does more than its base and its children do
LARGEST_BIAS_CODE = 2**30  # so that sums fit into 32 bits. A channel with weights near zero gets a coarser scale
FORMATS = {"input": Static("input_", 0, 255), "output": Static("output_", 0, 255)}


class _Site(NamedTuple):
    path: str  # in the step's module
    side: str


def with_norms_folded(step: Step) -> Step:
    """Each BatchNorm that alone reads a convolution's output goes into that convolution."""
    nodes, folded = find_taps(Reference(step)), step.shared()
    modules: dict[str, Any] = dict(folded.module.named_modules())
    for path, conv in modules.items():
        reader = _only_reader(nodes, TapId(path, 0, "output", 0)) if isinstance(conv, nn.Conv2d) else None
        norm = modules.get(reader or "")
        if reader and isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
            parent, _, name = reader.rpartition(".")
            setattr(
                modules[parent], name, nn.Sequential(OrderedDict(norm.named_children()))
            )  # timm's has an activation
    before, after = (Reference(each).traits.outputs for each in (step, folded))
    limit = FOLDING_ERROR if all(x.element_size() > 2 for x in step.model.parameters()) else 50 * FOLDING_ERROR
    return folded if all(measure(after[key], x).error <= limit for key, x in before.items()) else step


def calibrated(step: Step, batches: Iterable[Tensors]) -> Step:
    """A copy with all its convolutions and linear layers quantized, for the ranges that they meet on these batches."""
    nodes, result = find_taps(Reference(step)), step.shared()
    modules: dict[str, Any] = dict(result.module.named_modules())
    layers = [path for path, each in modules.items() if _is_layer(each) and TapId(path, 0, "output", 0) in nodes]
    inputs = {path: _input_site(nodes, modules, path) for path in layers}
    outputs = [_output_site(nodes, modules, path) for path in layers if _feeds_another(nodes, path, layers)]
    observers = _observe(step, {*inputs.values(), *outputs}, batches)
    scales = {}
    for site, observer in observers.items():
        scales[site], zero_point = observer.calculate_qparams()
        FORMATS[site.side].attach(modules[site.path], scales[site], zero_point)
        if site.side == "output":
            modules[site.path].register_forward_hook(FORMATS["output"].on_output)
    for path, site in inputs.items():
        bias = modules[path]._parameters.pop("bias", None)
        least_scale = None if bias is None else bias.detach().float().abs() / (scales[site] * LARGEST_BIAS_CODE)
        layer = make_quantized(modules[path], *by_channel(modules[path].weight, 8, least_scale), 8)
        layer.input_format = FORMATS["input"] if site.side == "input" else None
        if bias is not None:
            layer.register_buffer("bias_scale", layer.weight_scale.flatten() * scales[site])
            layer.register_buffer("bias_codes", as_sum_codes(bias, layer.bias_scale))
    return result


def _is_layer(module: nn.Module) -> bool:
    """A subclass may change its weight before the product, as one that standardizes it does."""
    return type(module) in (nn.Conv2d, nn.Linear) or type(module).__name__ == "Conv2dSame"


def _only_reader(nodes: Nodes, tap: TapId) -> str | None:
    """The path of the one module that reads a tensor, if both that and the tensor's own module are called once."""
    if tap not in nodes or len(nodes[tap].readers) != 1 or tap._replace(call=1) in nodes:
        return None
    [(path, _)] = nodes[tap].readers
    is_called_again = any(each.path == path and each.call for each in _all_taps(nodes))
    return None if is_called_again else path


def _all_taps(nodes: Nodes) -> Iterable[TapId]:
    return (each for key, node in nodes.items() for each in (key, *node.crossings) if isinstance(each, TapId))


def _input_site(nodes: Nodes, modules: dict[str, Any], path: str) -> _Site:
    """Where it can, it quantizes the tensor as it is made. So a shortcut gets the same codes as the layer."""
    entering = [key for key, node in nodes.items() if any(each[::2] == (path, "input") for each in node.crossings)]
    is_called_once = TapId(path, 1, "output", 0) not in nodes
    source = entering[0] if is_called_once and entering else None
    if isinstance(source, TapId) and source.side == "output" and _returns_one_tensor(modules[source.path]):
        return _Site(source.path, "output")
    return _Site(path, "input")


def _returns_one_tensor(module: nn.Module) -> bool:
    kind = type(module)
    is_torchs_own = kind.__module__.startswith("torch.nn.modules") and not isinstance(
        module, (nn.RNNBase, nn.MultiheadAttention)
    )
    return (
        (is_torchs_own or _is_layer(module))
        and not list(module.children())
        and not getattr(module, "return_indices", False)
    )


def _output_site(nodes: Nodes, modules: dict[str, Any], path: str) -> _Site:
    """A ReLU that follows costs nothing there: the codes then start at zero."""
    readers = {reader for reader, _ in nodes[TapId(path, 0, "output", 0)].readers}
    if len(readers) == 1 and type(modules[min(readers)]) in (nn.ReLU, nn.ReLU6):
        return _Site(min(readers), "output")
    return _Site(path, "output")


def _feeds_another(nodes: Nodes, path: str, layers: list[str]) -> bool:
    """The model's own outputs stay as precise as the last sums are."""
    pending: list[Key] = [TapId(path, 0, "output", 0)]
    seen: set[Key] = set()
    while pending:
        children = nodes[pending.pop()].children - seen
        if any(nodes[child].writer in layers for child in children):
            return True
        seen |= children
        pending += children
    return False


def _observe(step: Step, sites: Iterable[_Site], batches: Iterable[Tensors]) -> dict[_Site, Any]:
    reference, observers = Reference(step), {site: new_observer() for site in sorted(sites)}
    own = reference.copy()
    for site, observer in observers.items():

        def note(module: nn.Module, arguments: Any, y: Tensor, site: _Site = site, observer: Any = observer) -> None:
            observer(y if site.side == "output" else arguments[0])

        own.module.get_submodule(site.path).register_forward_hook(note)
    for batch in batches:
        reference.call(own, batch)
    return observers
