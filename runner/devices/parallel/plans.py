"""`mode.parallel`: each plan changes one rank's model, or returns a module around it."""

from __future__ import annotations

import importlib
from collections import Counter
from typing import Any, Callable, Iterator, Optional

from torch import Tensor, nn

from runner.errors import DeviceUnavailable, InvalidInput, raising

Plan = Callable[[nn.Module, Any], Optional[nn.Module]]  # takes the model and a DeviceMesh of all ranks

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def ddp(model: nn.Module, *, is_reentrant: bool) -> nn.Module:
    """A parameter may get a gradient on only some ranks. DDP cannot look for those past a reentrant checkpoint."""
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=not is_reentrant)


def fsdp(model: nn.Module, mesh: Any) -> None:
    """Each block is gathered by itself. All else, tied weights included, is gathered with the model."""
    with _needing("fsdp", "torch 2.6"):
        fully_shard = importlib.import_module("torch.distributed.fsdp").fully_shard
    uses = _uses(model)
    for block in _blocks(model):
        if all(uses[parameter] == count for parameter, count in _uses(block).items()):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def tp(model: nn.Module, mesh: Any) -> None:
    if getattr(model, "tp_plan", None) and hasattr(type(model), "tp_plan"):  # and not a wrapper that forwards it
        _with_own_plan(model, mesh)
    else:
        _by_columns(model, mesh)


BUILT_IN: dict[str, Plan] = {"fsdp": fsdp, "tp": tp}


def _with_own_plan(model: Any, mesh: Any) -> None:
    """Of a transformers model, applied by transformers."""
    with _needing("tp", "a later transformers, such as 5.27"):
        config = importlib.import_module("transformers.distributed").DistributedConfig(tp_size=mesh.size())
        apply = importlib.import_module("transformers.distributed.tensor_parallel").apply_tensor_parallelism
        plan = model._resolve_parallel_plans(config)[0]
    for key, projection in {"num_attention_heads": "q_proj", "num_key_value_heads": "k_proj"}.items():
        heads = getattr(model.config.get_text_config(), key, None) or 0
        if heads % mesh.size() and any(name.endswith(projection) and plan[name] == "colwise" for name in plan):
            raise InvalidInput(f"mode.parallel=tp cannot divide {key}={heads} among {mesh.size()} ranks")
    # transformers divides a model before it ties its weights.
    firsts = dict(model.named_parameters())
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name not in firsts:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(parameter.detach(), parameter.requires_grad))
    apply(model, mesh, plan)
    model.tie_weights()


def _by_columns(model: nn.Module, mesh: Any) -> None:
    """Each linear layer gathers its own output, which is right whatever lies between the layers."""
    with _needing("tp", "torch 2.6"):
        styles = importlib.import_module("torch.distributed.tensor.parallel")
        whole = importlib.import_module("torch.distributed.tensor").Replicate()
    uses = _uses(model)
    layers = [each for each in model.modules() if type(each) is nn.Linear and uses[each.weight] == 1]
    if not (layers := [each for each in layers if each.out_features >= mesh.size()]):
        raise InvalidInput(
            "mode.parallel=tp finds neither a plan of the model's own nor an nn.Linear to divide. "
            "Give the dotted path of a function(model, mesh) instead"
        )
    for layer in layers:
        styles.parallelize_module(layer, mesh, styles.ColwiseParallel(output_layouts=whole))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of containers that have modules of their own, and can be called."""
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        if isinstance(module, CONTAINERS) and is_callable and list(child.children()):
            yield child
        else:
            yield from _blocks(child)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _needing(plan: str, library: str) -> Any:
    return raising(DeviceUnavailable, f"mode.parallel={plan} needs {library}", ImportError, AttributeError)
