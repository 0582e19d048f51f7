"""Completes a launch's code with the functions that reach its buffers, once their formats are known."""

import functools
from collections.abc import Container, Mapping
from dataclasses import dataclass

from glinfer import ir
from glinfer.backend import BufferAlias
from glinfer.ir import Size, Tensor
from glinfer_wgpu_gl._compile.shader import Access, Launch, uniform
from glinfer_wgpu_gl._compile.shortcuts import for_halves
from glinfer_wgpu_gl._compile.storage import element_type, encoded_quad, read_functions, scalar_type, vector_type
from glinfer_wgpu_gl._format import Format
from glinfer_wgpu_gl._target import Target


@dataclass(frozen=True)
class Binding:
    """One array in a shader: a tensor, or one piece of a tensor that is larger than a binding."""

    name: str
    element: str
    writable: bool
    tensor: Tensor
    piece: int


@dataclass(frozen=True)
class Module:
    """A whole shader in the kernels' language, without the declarations that a dialect adds."""

    code: str
    threads: int
    bindings: tuple[Binding, ...]
    shared: Mapping[str, tuple[str, int]]
    uniforms: tuple[Size, ...]

    @property
    def uniform_vectors(self) -> int:
        return (len(self.uniforms) + 5) // 4


@dataclass(frozen=True)
class Linker:
    aliases: Mapping[Tensor, BufferAlias]
    formats: Mapping[Tensor, Format]
    workspace_sizes: Mapping[Tensor, Size]
    #: The activations that may be rounded to halves.
    halves: Container[Tensor]
    target: Target

    def link(self, launch: Launch, output: Tensor) -> Module:
        formats = self.formats
        bindings: list[Binding] = []
        functions = ["uint opaque_zero() {\n    return uint(uniforms.sizes[0].x);\n}\n\n"]
        uniforms: list[Size] = list(launch.symbols)

        def bind(tensor: Tensor, name: str, use: str, element: str, size: int) -> list[str]:
            """Statements that apply `use` to the array element `i`, in whichever piece it lies."""
            if alias := self.aliases.get(tensor):
                run, pitch, offset = (
                    n * formats[tensor].bits // (8 * size) for n in (alias.run, alias.pitch, alias.offset)
                )
                bindings.append(Binding(name, element, tensor is output, alias.whole, 0))
                uniforms.append(offset)  # not a literal, so that equal layers share a program
                skipped = f"int(uint(i) / {run}u) * {pitch - run}"
                return [use.format(f"{name}[i + {skipped} + {uniform(len(uniforms) - 1)}]")]
            count = pieces(self.workspace_sizes.get(tensor, tensor.size), formats[tensor], self.target)
            span = self.target.piece_bytes // size
            names = [name] if count == 1 else [f"{name}_piece{n}" for n in range(count)]
            bindings.extend(Binding(piece, element, tensor is output, tensor, n) for n, piece in enumerate(names))
            if count == 1:
                return [use.format(f"{name}[i]")]
            lines = []
            for n, piece in enumerate(names):
                opening = "} else {" if n == count - 1 else f"{'} else ' * (n > 0)}if (i < {(n + 1) * span}) {{"
                lines += [opening, "    " + use.format(f"{piece}[i - {n * span}]")]
            return [*lines, "}"]

        def define(header: str, lines: list[str]) -> None:
            functions.append("\n    ".join([f"{header} {{", *lines]) + "\n}\n\n")

        for tensor, access in launch.reads.items():
            read, alias = functools.partial(bind, tensor, access.name, "return {};"), self.aliases.get(tensor)
            places = (alias.run, alias.pitch, alias.offset) if alias else ()
            is_aligned = all(n * formats[tensor].bits % 128 == 0 for n in places)
            for function in read_functions(
                access.name, formats[tensor], tensor.dtype, access.uses, read, is_aligned=is_aligned
            ):
                define(*function)
        quad_header = f"void result_put_quad(int i, {vector_type(output.dtype)} value)"
        form = formats[output]
        if writes_only_quads(launch.writes):
            define(
                quad_header, bind(output, "result", f"{{}} = {encoded_quad(form, 'value')};", *element_type(form, True))
            )
        else:
            header = f"void result_put(int i, {scalar_type(output.dtype)} value)"
            define(header, bind(output, "result", "{} = value;", *element_type(form, False)))
            if "quad" in launch.writes.uses:
                define(quad_header, [f"result_put(4 * i + {lane}, value[{lane}]);" for lane in range(4)])
        code = for_halves(launch.code) if launch.is_smooth and output in self.halves else launch.code
        return Module("".join(functions) + code, launch.threads, tuple(bindings), launch.shared, tuple(uniforms))


def pieces(elements: Size, form: Format, target: Target) -> int:
    """How many bindings a tensor takes."""
    capacity = target.piece_bytes * 8 // form.bits
    return 1 if elements <= capacity else int(ir.ceil_div(elements, capacity))


def writes_only_quads(access: Access) -> bool:
    return access.uses == {"quad"}
