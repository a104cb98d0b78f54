"""Which weights of a replacement stand for which of its original.

The reference takes on the replacement's weights, under their names, and computes the original's from them in each pass.
So autograd gives it gradients of the same names and shapes, and no check needs to know of the difference.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from runner.errors import WrongReplacement, listing, raising
from runner.measuring import same_bits
from runner.step import OnDemand, Tensors

HOOK = "original_weights"
ADVICE = f"If a weight is renamed or merged, give its new module a method {HOOK}; see docs/patched-models.md"
ROUNDINGS = 4  # that a weight may go through on its way there and back


class _Hook(NamedTuple):
    prefix: str  # of its module's weights
    function: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor | None]]


class WeightMap:
    def __init__(self, original: nn.Module, replacement: nn.Module, *, training: bool) -> None:
        """Refuses a pair in which a weight is not accounted for."""
        theirs, ours = weights_of(original), weights_of(replacement)
        self._dtypes = {name: x.dtype for name, x in theirs.items()}
        self._hooks = [
            _Hook(f"{path}." if path else "", getattr(module, HOOK))
            for path, module in replacement.named_modules()
            if HOOK in vars(module) or hasattr(type(module), HOOK)
        ]
        self._sources: set[str] = set()  # the replacement's weights that others are computed from
        with torch.no_grad():
            given = self._from_hooks(ours, self._sources)
        if unknown := given.keys() - theirs.keys():
            raise WrongReplacement(f"{HOOK} returns {listing(unknown)}, which the original does not have")

        # A buffer that no state dict holds is part of the code, such as a table of angles. Each side keeps its own.
        stored = {id(x) for x in original.state_dict(keep_vars=True).values()}
        constants = [name for name, x in theirs.items() if id(x) not in stored and name not in given]
        kept = [name for name in constants if not (name in ours and _is_same(ours[name], theirs[name]))]
        kept += [name for name, x in given.items() if x is None]
        self._kept = {name: theirs[name].detach() for name in kept}
        self._computed = given.keys() - self._kept.keys()
        self._same = [name for name in theirs if name not in given and name not in kept]
        if missing := [name for name in self._same if name not in ours]:
            raise WrongReplacement(f"the replacement lacks the original's {listing(missing)}. {ADVICE}")
        self._cast = [name for name in self._same if ours[name].dtype != theirs[name].dtype]
        self._sources.update(self._cast)
        for name, x in self.original_weights(ours).items():
            if x.shape != theirs[name].shape:
                shapes = f"{list(x.shape)} in the replacement, and {list(theirs[name].shape)} in the original"
                raise WrongReplacement(f"{name} has the shape {shapes}. {ADVICE}")
        if training:
            self._require_same_training(theirs, dict(replacement.named_parameters()), ours)

    def original_weights(self, weights: Mapping[str, Tensor]) -> Tensors:
        """From the replacement's. It leaves out those that the original keeps for itself."""
        return {**{name: weights[name] for name in self._same}, **self._derived(weights)}

    def require_same_values(self, original: nn.Module, replacement: nn.Module) -> None:
        """The reference would follow a weight that was reset or mixed up, and so hide that fault."""
        theirs, ours = weights_of(original), weights_of(replacement)
        with torch.no_grad():
            found = self.original_weights(ours)
            sources = [ours[name] for name in self._sources if ours[name].is_floating_point() and ours[name].numel()]
            eps = max((torch.finfo(x.dtype).eps for x in sources), default=0.0)
            changed = [name for name, x in found.items() if not _is_close(x, theirs[name], ROUNDINGS * eps)]
        if changed:
            raise WrongReplacement(
                f"the replacement has other values than the original in {listing(changed)}. {ADVICE}"
            )

    def install(self, original: nn.Module, replacement: nn.Module) -> None:
        """Changes a copy of the original, so that it holds the replacement's weights."""
        theirs, ours = weights_of(original), weights_of(replacement)
        replaced = {id(theirs[name]): name for name in (*self._computed, *self._cast, *self._kept)}
        self._homes: list[tuple[str, str, str]] = []  # a module's path, its attribute, and the weight that it holds
        for path, module in original.named_modules():
            for members in (module._parameters, module._buffers):
                for attribute in [key for key, x in members.items() if id(x) in replaced]:
                    self._homes.append((path, attribute, replaced[id(members.pop(attribute))]))
        for name in sorted(self._sources - (set(self._same) - set(self._cast))):
            _register(original, name, ours[name])
        if self._homes:
            original.register_forward_pre_hook(self._set_attributes)

    def __deepcopy__(self, memo: Any) -> WeightMap:
        return self

    def _set_attributes(self, module: nn.Module, arguments: Any) -> None:
        weights = weights_of(module)
        place = next(iter(weights.values())).device if weights else None
        values = {**{name: x.to(place) for name, x in self._kept.items()}, **self._derived(weights)}
        for path, attribute, name in self._homes:
            vars(module.get_submodule(path))[attribute] = values[name]  # which hides a parameter of that name

    def _derived(self, weights: Mapping[str, Tensor]) -> Tensors:
        found = {**{name: weights[name] for name in self._cast}, **self._from_hooks(weights, set())}
        return {name: self._in_type(name, x) for name, x in found.items() if x is not None}

    def _in_type(self, name: str, x: Tensor) -> Tensor:
        return x if x.dtype == torch.float64 else x.to(self._dtypes[name])  # a reference in float64 stays so

    def _from_hooks(self, weights: Mapping[str, Tensor], read: set[str]) -> dict[str, Tensor | None]:
        """Adds the names of the weights that the hooks ask for to `read`."""
        found: dict[str, Tensor | None] = {}
        for prefix, function in self._hooks:

            def weight(name: str, prefix: str = prefix) -> Tensor:
                read.add(prefix + name)
                return weights[prefix + name]

            own = OnDemand([name[len(prefix) :] for name in weights if name.startswith(prefix)], weight)
            with raising(WrongReplacement, f"{prefix}{HOOK} fails"):
                found.update({prefix + name: x for name, x in function(own).items()})
        return found

    def _require_same_training(self, theirs: Tensors, parameters: Mapping[str, Tensor], ours: Tensors) -> None:
        if added := parameters.keys() - self._sources - set(self._same):
            raise WrongReplacement(f"no weight of the original accounts for {listing(added)}. {ADVICE}")
        with torch.enable_grad():
            trained = {name for name, x in self.original_weights(ours).items() if x.requires_grad}
        if differing := trained ^ {name for name, x in theirs.items() if x.requires_grad}:
            raise WrongReplacement(f"only one of the replacement and the original trains {listing(differing)}")


def weights_of(module: nn.Module) -> Tensors:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and same_bits(one.to(other.device), other)


def _is_close(found: Tensor, original: Tensor, tolerance: float) -> bool:
    """The tolerance is also absolute, since a weight may be stored as its difference from one."""
    found = found.to(original)
    return same_bits(found, original) or (
        original.is_floating_point() and found.allclose(original, tolerance, tolerance)
    )


def _register(root: nn.Module, name: str, like: Tensor) -> None:
    *path, attribute = name.split(".")
    for part in path:
        if root._modules.get(part) is None:
            root._modules[part] = nn.Identity()  # a container may call it
        root = root.get_submodule(part)
    if isinstance(like, nn.Parameter):
        root._parameters[attribute] = nn.Parameter(like.detach().clone(), like.requires_grad)
    else:
        root._buffers[attribute] = like.clone()
