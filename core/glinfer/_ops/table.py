"""How a module of built-in operators lists them."""

from collections.abc import Callable
from typing import Any, TypeVar

from glinfer.contracts import Operator, op

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Table(list[Operator]):
    """`@OPERATORS.op(...)` is `glinfer.op`, but it lists the operator and leaves the function as it is."""

    def __init__(self, domain: str = "") -> None:
        super().__init__()
        self._domain = domain

    def op(self, name: str, **contract: Any) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            self.append(op(name, **{"domain": self._domain, **contract})(function))
            return function

        return register
