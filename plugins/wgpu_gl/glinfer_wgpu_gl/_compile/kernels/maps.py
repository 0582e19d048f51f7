"""The elementwise kernel, Map: each thread computes one element, or one vector of four."""

from glinfer import ir
from glinfer.backend import Kernel, Step
from glinfer.ir import Map, Tensor
from glinfer_wgpu_gl._compile.shader import Launch, Shader
from glinfer_wgpu_gl._target import Target

_THREADS = 128
#: Below this, vectors only make the shader longer.
_VECTOR_ELEMENTS = 1024


def build(step: Step, target: Target) -> Launch:
    output = step.output
    in_quads = ir.known_factor(output.size) % 4 == 0 and ir.hint(output.size) >= _VECTOR_ELEMENTS
    return _launch(step, 4 if in_quads and output.dtype.itemsize <= 4 else 1)


def copy_in_quads(source: Tensor, output: Tensor) -> Launch:
    """Copy a tensor of whole vectors."""
    axes = ir.variables(source.shape)
    return _launch(Step(Map(axes, source[axes]), Kernel("copy", Map, ()), output, ()), 4)


def _launch(step: Step, lanes: int) -> Launch:
    source, output = step.primitive, step.output
    items = output.size // lanes
    shader = Shader(step, _THREADS)
    with shader.main(ir.ceil_div(items, _THREADS)):
        item = shader.index("item", f"group * {_THREADS} + thread", items)
        with shader.block(f"if (item < {shader.size(items)})"):
            indices = [ir.unflatten(item * lanes + lane, output.shape) for lane in range(lanes)]
            values = [ir.substitute(source.body, source.axes, index) for index in indices]
            if lanes == 4:
                shader.store_quad(indices, values)
            else:
                shader.store(indices[0], values[0])
    return shader.launch(output.size * source.body.depth)
