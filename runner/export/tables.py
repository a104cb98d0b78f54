"""The exporters keep their rules in tables, by the operator that each is for."""

from collections.abc import Callable
from typing import Any


class Table(dict[Any, Callable[..., Any]]):
    def register(self, *operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """A decorator that makes its function the rule of these operators."""

        def decorate(rule: Callable[..., Any]) -> Callable[..., Any]:
            self.update(dict.fromkeys(operators, rule))
            return rule

        return decorate
