"""What the operators of `torch.library` compute, in operators that the exporters know."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch._decomp import decomposition_table

from runner.errors import InvalidInput

Definition = Callable[..., Any]
_REGISTERED: dict[str, Definition] = {}  # by `namespace::operator`


def register_export(operator: Any, definition: Definition) -> None:
    """Export `operator` as `definition`, which takes its arguments and computes its results with other operators.

    `operator` is what `torch.library.custom_op` returns, a member of `torch.ops`, or the name `namespace::operator`.
    Eager PyTorch still runs the operator's own kernel, so the checks compare the two.
    """
    name = operator if isinstance(operator, str) else _name_of(getattr(operator, "_opoverload", operator))
    if not name or "::" not in name or _is_torchs_own(name):
        raise InvalidInput(f"{operator!r} is no operator of torch.library, such as 'mine::rms_norm'")
    if not callable(definition):
        raise InvalidInput(f"the definition of {name} must be a function, not a {type(definition).__name__}")
    _REGISTERED[name] = definition


def definition_of(operator: Any) -> Definition | None:
    """The registered one, or else torch's decomposition. None for an operator that is torch's own."""
    if not (name := custom_name(operator)):
        return None
    return _REGISTERED.get(name) or decomposition_table.get(getattr(operator, "default", operator))


def custom_name(operator: Any) -> str | None:
    """`namespace::operator`, if it is an operator and not torch's own."""
    name = _name_of(operator)
    return None if not name or _is_torchs_own(name) else name


def _name_of(operator: Any) -> str | None:
    if isinstance(operator, torch._ops.OpOverload):
        return str(operator._schema.name)
    return operator._qualified_op_name if isinstance(operator, torch._ops.OpOverloadPacket) else None


def _is_torchs_own(name: str) -> bool:
    return name.partition("::")[0] in ("aten", "prim", "prims", "profiler")
