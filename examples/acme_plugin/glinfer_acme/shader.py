"""A hand-written shader for `gl`, which `vulkan` takes too. The others go on using `MovingMax.expand`."""

from glinfer import dtypes, ir
from glinfer.backend import Kernel
from glinfer_acme.moving_max import MovingMax

THREADS = 64
MAX_WIDTH = 4096  # some drivers silently end a long loop


def applies(tensor, device):
    return tensor.dtype == dtypes.FLOAT32 and tensor.source.width <= MAX_WIDTH


def build(step, device):
    from glinfer_wgpu_gl import Shader  # only they call this, so the plugin also works without those backends

    x, width, output = step.primitive.x, step.primitive.width, step.output
    shader = Shader(step, THREADS)
    with shader.main(groups=ir.ceil_div(output.size, THREADS)):
        item = shader.index("item", f"min(group * {THREADS} + thread, {shader.size(output.size - 1)})", output.size)
        *row, last = ir.unflatten(item, output.shape)
        shader.line(f"float best = {shader.value(step.read(x, (*row, last)))};")
        with shader.block(f"for (int back = 1; back < {width}; back++)"):
            earlier = shader.index("earlier", f"max({shader.value(last)} - back, 0)", output.shape[-1])
            value = shader.value(step.read(x, (*row, earlier)))
            shader.line(f"best = isnan({value}) || {value} > best ? {value} : best;")
        shader.store((*row, last), ir.placeholder("best", dtypes.FLOAT32))
    return shader.launch(flops=output.size * width)


KERNEL = Kernel("acme moving max", MovingMax, ("gl",), build=build, applies=applies)
