"""Operator contracts. A function's signature says what its operator takes."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from glinfer.errors import ModelError, PluginError, UnsupportedError

if TYPE_CHECKING:
    import onnx

#: lowering: builds primitives, and so runs on every backend.
#: host: a NumPy function of the inputs. It is reported, and refused under `host_fallback=False`.
#: control: drives subgraphs over the values of a run, where its lowering cannot put them in line.
Kind: TypeAlias = Literal["lowering", "host", "control"]


class Subgraph(Protocol):
    """A graph attribute. A lowering calls it with tensors, a control operator with the run's values."""

    @property
    def proto(self) -> onnx.GraphProto: ...

    def __call__(self, *inputs: Any) -> list[Any]: ...


@dataclass(frozen=True)
class NodeInfo:
    """What a keyword-only parameter annotated with this class receives."""

    opset: int
    #: For each of the node's outputs, whether the model names it.
    outputs: tuple[bool, ...]
    #: `compute(function, *values, **settings)` applies a function of tensors, which gives a tensor or a list. In a
    #: control operator it runs on the device, and is planned once for the function and its hashable settings.
    compute: Callable[..., Any]
    #: The session's options.
    options: Mapping[str, Any]
    #: What the node keeps from one run to the next, such as a random generator.
    state: dict[Hashable, Any]
    #: In a lowering, gives the tensor that random numbers are counted from, and a number for this use of it.
    _draw: Callable[[], Any] | None = None
    #: In a lowering, on a device that reads counts: gives the size that an int32 scalar holds, given its bound.
    _count: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Operator:
    """An operator's meaning, from one opset until a later `since` takes over. `op` makes one."""

    name: str
    domain: str
    since: int
    function: Callable[..., Any]
    kind: Kind = "lowering"
    overrides: bool = False
    random: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # The decorator gave the function's name to this object, so pickle would not find the function.
        home = getattr(self.function, "__module__", "")
        name = getattr(self.function, "__qualname__", "")
        if getattr(sys.modules.get(home), name, None) is self:
            return pkgutil.resolve_name, (f"{home}:{name}",)
        return Operator, tuple(getattr(self, field.name) for field in fields(self))

    @functools.cached_property
    def _parameters(self) -> list[tuple[inspect.Parameter, Any]]:
        target = self.function.func if isinstance(self.function, functools.partial) else self.function
        try:
            hints = typing.get_type_hints(target, include_extras=True)
        except NameError as error:
            raise PluginError(f"the annotations of {self.name} must be importable at run time: {error}") from error
        parameters = inspect.signature(self.function).parameters.values()
        return [(parameter, _role(hints.get(parameter.name))) for parameter in parameters]

    def _invoke(
        self,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        info: Callable[[], NodeInfo],
        planning_value: Callable[[str, Any], Any],
    ) -> list[Any]:
        """Call the function for a node. A missing input is None, or the attribute of its parameter's name."""
        waiting, unused = list(inputs), dict(attributes)
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for parameter, role in self._parameters:
            name = parameter.name
            if parameter.kind == parameter.VAR_POSITIONAL:
                args, waiting = args + waiting, []
            elif parameter.kind == parameter.VAR_KEYWORD:
                kwargs, unused = kwargs | unused, {}
            elif parameter.kind == parameter.KEYWORD_ONLY:
                if role is NodeInfo or name in unused:
                    kwargs[name] = info() if role is NodeInfo else unused.pop(name)
                elif parameter.default is parameter.empty:
                    raise ModelError(f"the attribute {name} is missing")
            else:
                value = waiting.pop(0) if waiting else None
                if value is None and role and name in unused:
                    value = unused.pop(name)
                if value is None and parameter.default is parameter.empty:
                    raise ModelError(f"the input {name} is missing")
                args.append(parameter.default if value is None else planning_value(role, value) if role else value)
        if any(value is not None for value in waiting):
            raise UnsupportedError(f"{self.name} does not take {len(inputs)} inputs")
        if unused:
            raise UnsupportedError(f"{self.name} does not handle the attribute {', '.join(sorted(unused))}")
        result = self.function(*args, **kwargs)
        return list(result) if isinstance(result, tuple) else [result]


def _role(hint: Any) -> Any:
    if hint is NodeInfo:
        return hint
    for candidate in (hint, *typing.get_args(hint)):
        if typing.get_origin(candidate) is typing.Annotated:
            return candidate.__metadata__[0]
    return None


def op(
    name: str,
    *,
    domain: str = "",
    since: int = 1,
    kind: Kind = "lowering",
    overrides: bool = False,
    random: bool = False,
) -> Callable[[Callable[..., Any]], Operator]:
    """Declare a function to be an operator, from opset `since` of its domain.

    Positional parameters are the inputs, and keyword-only ones the attributes. Several outputs are a
    tuple; a list is one output, a sequence. `overrides` allows it to replace another plugin's operator,
    and `random` keeps it from being folded.
    """
    if not isinstance(name, str):
        raise PluginError('op takes the name of the operator, as in @glinfer.op("Name", domain="com.example")')
    if kind not in typing.get_args(Kind):
        raise PluginError(f"the kind of {name} must be one of {', '.join(typing.get_args(Kind))}, not {kind!r}")
    domain = "" if domain == "ai.onnx" else domain
    return lambda function: Operator(name, domain, since, function, kind, overrides, random)
