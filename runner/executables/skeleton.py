"""A model's tensors under their names, without its code: what stands for the model beside a loaded program."""

from __future__ import annotations

import math
from typing import Mapping

import torch
from torch import Tensor, nn

from runner.executables.archive import LARGEST_UNPACKED
from runner.executables.manifest import Role, Spec
from runner.step import Step, Tensors


def specs_of(tensors: Mapping[str, Tensor]) -> dict[str, Spec]:
    return {name: Spec(str(x.dtype).rpartition(".")[2], list(x.shape)) for name, x in tensors.items()}


def weight_specs(step: Step) -> dict[str, Spec]:
    names: dict[int, list[str]] = {}
    for name, tensor in step.model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)

    def role(tensor: Tensor) -> Role:
        if isinstance(tensor, nn.Parameter):
            return "parameter" if tensor.requires_grad else "frozen"
        return "buffer" if id(tensor) in names else "constant"

    weights = step.weights()
    return {
        name: Spec(spec.dtype, spec.shape, role(x), [alias for alias in names.get(id(x), []) if alias != name])
        for (name, spec), x in zip(specs_of(weights).items(), weights.values())
    }


def zeros(specs: Mapping[str, Spec]) -> Tensors:
    """Zero tensors that are views of one number, so they take no memory."""
    made = {name: torch.zeros((), dtype=getattr(torch, spec.dtype)).expand(spec.shape) for name, spec in specs.items()}
    if sum(math.prod(x.shape) * x.element_size() for x in made.values()) > LARGEST_UNPACKED:
        raise ValueError(f"its tensors are above {LARGEST_UNPACKED >> 30} GiB")
    return made


def module_from_specs(specs: Mapping[str, Spec], values: Tensors) -> nn.Module:
    """A module that holds these tensors. Those that `values` lacks are zero."""
    model = nn.Module()
    tensors = {}
    for name, blank in zeros(specs).items():
        tensor = values[name] if name in values else blank.clone()
        role = specs[name].role
        tensors[name] = nn.Parameter(tensor, role == "parameter") if role in ("parameter", "frozen") else tensor
    # Aliases last, so that the parameters come in the model's own order.
    homes = [*((name, name) for name in specs), *((alias, name) for name in specs for alias in specs[name].aliases)]
    for home, name in homes:
        path, _, attribute = home.rpartition(".")
        if isinstance(tensor := tensors[name], nn.Parameter):
            _owner(model, path).register_parameter(attribute, tensor)
        else:
            _owner(model, path).register_buffer(attribute, tensor, persistent=specs[name].role != "constant")
    return model


def under(root: str, model: nn.Module) -> nn.Module:
    """A module in which `model` sits at `root`."""
    if not root:
        return model
    outer = nn.Module()
    path, _, name = root.rpartition(".")
    _owner(outer, path).add_module(name, model)
    return outer


def _owner(module: nn.Module, path: str) -> nn.Module:
    for name in filter(None, path.split(".")):
        if not hasattr(module, name):
            module.add_module(name, nn.Module())
        module = module.get_submodule(name)
    return module
