"""Names for the tensors that a model returns in a tuple, a transformers output or any nesting of these."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from torch import Tensor

from runner.step import Tensors


def named_outputs(returned: Any) -> Tensors:
    """Anything that is no tensor, such as None or a cache object, is left out."""
    return dict(zip(_leaves(output_names(returned), str), _leaves(returned, Tensor)))


def output_names(returned: Any) -> Any:
    """The same nesting as JSON, with each tensor's path as its name. A first tensor of one number is the loss."""
    if _has_fields(returned):
        return _names(returned, "")
    first = returned[0] if isinstance(returned, (list, tuple)) and returned else returned
    names = _names(returned, "output")
    if not (isinstance(first, Tensor) and first.ndim == 0 and first.is_floating_point()):
        return names
    return "loss" if first is returned else ["loss", *names[1:]]


def nested(names: Any, outputs: Tensors) -> Any:
    """The reverse of `named_outputs`, in tuples and dicts."""
    if isinstance(names, dict):
        return {key: nested(each, outputs) for key, each in names.items()}
    return tuple(nested(each, outputs) for each in names) if isinstance(names, list) else outputs.get(names)


def _has_fields(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "_fields") or hasattr(value, "__dataclass_fields__")


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    return value._asdict() if hasattr(value, "_fields") else vars(value)


def _names(value: Any, path: str) -> Any:
    if _has_fields(value):
        return {str(key): _names(item, f"{path}.{key}" if path else str(key)) for key, item in _fields(value).items()}
    if isinstance(value, (list, tuple)):
        return [_names(item, f"{path}.{number}") for number, item in enumerate(value)]
    return path if isinstance(value, Tensor) else None


def _leaves(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif _has_fields(value) or isinstance(value, (list, tuple)):
        for item in _fields(value).values() if _has_fields(value) else value:
            yield from _leaves(item, kind)
