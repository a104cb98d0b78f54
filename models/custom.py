"""The user's own model, from a function that `model.factory` names."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from typing import Any, Mapping, Sequence

from torch import Tensor, nn

from runner.errors import InvalidInput, describe
from runner.host.imports import resolve
from runner.model import InputSpec, Model
from runner.step import tensors_only
from runner.storage.old_pickles import old_class_paths
from runner.tasks.outputs import named_outputs

REPRODUCER = "repro.make"  # the factory in a reproducer's script, which unpickles a module


class Custom(Model):
    def __init__(
        self,
        factory: str,
        input_shape: Sequence[int],
        num_classes: int | None = None,
        args: dict[str, Any] | None = None,
    ) -> None:
        self._name = factory
        self._factory = resolve(factory)
        self._args = args or {}
        if not callable(self._factory):
            raise InvalidInput(f"model.factory={factory} is not a function")
        self.num_classes = num_classes
        self.initial_source = f"{factory}()"
        self._module, batch = self._call(num_classes)
        self.inputs = InputSpec(tuple(input_shape)) if batch is None else InputSpec(batch=batch)

    def build(self, num_classes: int | None, pretrained: bool) -> nn.Module:
        return self._module if num_classes == self.num_classes else self._call(num_classes)[0]

    def _call(self, num_classes: int | None) -> tuple[nn.Module, dict[str, Tensor] | None]:
        args = dict(self._args)
        if num_classes is not None and "num_classes" in inspect.signature(self._factory).parameters:
            args["num_classes"] = num_classes
        try:
            with old_class_paths() if self._name == REPRODUCER else nullcontext():
                made: Any = self._factory(**args)
        except Exception as error:
            raise InvalidInput(f"{self._name}() raised {describe(error)}") from error
        if isinstance(made, nn.Module):
            return made, None
        is_sequence = isinstance(made, (tuple, list))
        if not (is_sequence and len(made) == 2 and isinstance(made[0], nn.Module) and isinstance(made[1], Mapping)):
            found = f"({', '.join(type(each).__name__ for each in made)})" if is_sequence else type(made).__name__
            wanted = "an nn.Module, or a pair of one and a dict of tensors"
            raise InvalidInput(f"{self._name}() must return {wanted}, not {found}")
        module, batch = made
        module.register_forward_hook(_name_outputs)
        return module, tensors_only(batch, f"the batch of {self._name}()")


def _name_outputs(module: nn.Module, arguments: Any, returned: Any) -> Any:
    return named_outputs(returned) or returned
