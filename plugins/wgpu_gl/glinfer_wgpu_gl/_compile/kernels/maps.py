"""The elementwise kernel, Map: each thread computes one element, or one vector of four."""

import functools
from collections.abc import Callable, Sequence

from glinfer import ir
from glinfer.backend import Append, Kernel, Step
from glinfer.ir import Expr, Map, Tensor
from glinfer_wgpu_gl._compile.shader import Launch, Shader
from glinfer_wgpu_gl._compile.variants import HeadAndTail
from glinfer_wgpu_gl._target import Target

_THREADS = 128
#: Below this, vectors only make the shader longer.
_VECTOR_ELEMENTS = 1024


def build(step: Step, target: Target) -> Launch:
    source, output = step.primitive, step.output
    in_quads = ir.known_factor(output.size) % 4 == 0 and ir.hint(output.size) >= _VECTOR_ELEMENTS
    lanes = 4 if in_quads and output.dtype.itemsize <= 4 else 1
    return _launch(step, output.shape, lanes, functools.partial(ir.substitute, source.body, source.axes))


def build_append(step: Step, target: Target) -> HeadAndTail:
    source: Append = step.primitive

    def part(operand: Tensor, start: ir.Size) -> Launch:
        return _launch(
            step,
            operand.shape,
            4 if step.output.dtype.itemsize <= 4 else 1,
            functools.partial(step.read, operand),
            start,
        )

    return HeadAndTail(part(source.head, 0), part(source.tail, source.head.shape[0]))


def copy_in_quads(source: Tensor, output: Tensor) -> Launch:
    """Copy a tensor in whole vectors. A buffer has room for the last one."""
    padded = Tensor([4 * ir.ceil_div(source.size, 4)], output.dtype, output.source)
    step = Step(None, Kernel("copy", Map, ()), padded, ())
    return _launch(step, padded.shape, 4, lambda index: source[ir.unflatten(index[0], source.shape)])


def _launch(
    step: Step, shape: ir.Shape, lanes: int, element: Callable[[Sequence[Expr]], Expr], start: ir.Size = 0
) -> Launch:
    """Store an element for each index of a shape, from `start` on along the output's first axis."""
    items, shader = ir.product(shape) // lanes, Shader(step, _THREADS)
    with shader.main(ir.ceil_div(items, _THREADS)):
        item = shader.index("item", f"group * {_THREADS} + thread", items)
        with shader.block(f"if (item < {shader.size(items)})"):
            indices = [ir.unflatten(item * lanes + lane, shape) for lane in range(lanes)]
            values = list(map(element, indices))
            places = [(index[0] + start, *index[1:]) if index else () for index in indices]
            if lanes == 4:
                shader.store_quad(places, values)
            else:
                shader.store(places[0], values[0])
    return shader.launch(ir.product(shape) * values[0].depth)
