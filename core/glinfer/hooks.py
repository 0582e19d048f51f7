"""The hooks that a plugin implements. Each returns values, once for a registry."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import argparse

    from glinfer.backend import Backend, Kernel
    from glinfer.contracts import Operator
    from glinfer.export import ExportTarget
    from glinfer.ir import Tensor
    from glinfer.layout.kinds import Kind
    from glinfer.layout.strategies import Strategy

hookimpl = pluggy.HookimplMarker("glinfer")
_hookspec = pluggy.HookspecMarker("glinfer")


@dataclass(frozen=True)
class Pass:
    """Rewrites a plan's primitives before kernels are chosen. Passes of higher priority run first.

    `run` gets the plan's outputs, and changes tensors with `Tensor.become`.
    """

    name: str
    run: Callable[[Sequence[Tensor]], None]
    priority: int = 0


@dataclass(frozen=True)
class Command:
    """A subcommand of `glinfer`. `run` returns the exit status."""

    name: str
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]


@_hookspec
def glinfer_ops() -> Iterable[Operator]:  # type: ignore[empty-body]
    """Operators, made with `glinfer.op`."""


@_hookspec
def glinfer_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """Backends."""


@_hookspec
def glinfer_kernels() -> Iterable[Kernel]:  # type: ignore[empty-body]
    """Kernels, for the plugin's own backends or another's."""


@_hookspec
def glinfer_layouts() -> Iterable[Kind | Strategy]:  # type: ignore[empty-body]
    """Texture layouts and strategies."""


@_hookspec
def glinfer_passes() -> Iterable[Pass]:  # type: ignore[empty-body]
    """Graph passes."""


@_hookspec
def glinfer_commands() -> Iterable[Command]:  # type: ignore[empty-body]
    """Subcommands."""


@_hookspec
def glinfer_export_targets() -> Iterable[ExportTarget]:  # type: ignore[empty-body]
    """Choices of `glinfer export --target`."""
