"""The kernel of non-maximum suppression. A workgroup takes one class of one image, in blocks of the best boxes first.

Thread t owns the t-th box of every block. The boxes of a block are compared with each other, one thread then chooses
among them in order, and each thread compares its later boxes with those that were chosen.
"""

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Tensor
from glinfer_wgpu_gl._compile.shader import Launch, Shader
from glinfer_wgpu_gl._target import Limits, Target

_BLOCK, _UNROLLED = 128, 8
#: Each thread has a bit for each of its boxes, in so many words of shared memory.
_WORDS = 16
#: The most pairs of a chosen box and any box. On a GPU that is a fraction of a second, and on Mesa a loop's limit.
_MOST_PAIRS, _MOST_PAIRS_ON_A_CPU = 1 << 30, 72_000_000
_MOST_BOXES_ON_A_CPU = 10_000

#: `may_overlap` is quick, and errs only towards true. `overlaps` rounds each operation as a CPU does.
_OVERLAPS = """float common_area(vec4 a, vec4 b) {
    vec2 sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), vec2(0.0));
    return opaque_float(sides.x * sides.y);
}

float both_areas(vec4 a, vec4 b) {
    return opaque_float(opaque_float((a.z - a.x) * (a.w - a.y)) + opaque_float((b.z - b.x) * (b.w - b.y)));
}

bool may_overlap(vec4 a, vec4 b, float limit) {
    return (common_area(a, b) * 1.001) > (limit * (both_areas(a, b) - common_area(a, b)));
}

bool overlaps(vec4 a, vec4 b, float limit) {
    return lt_float(limit, div_float(common_area(a, b), both_areas(a, b) - common_area(a, b)));
}
"""


def fits(tensor: Tensor, limits: Limits) -> bool:
    assert isinstance(tensor.source, T.Suppression)
    boxes, most = tensor.source.order.shape[-1], tensor.shape[-1] - 1
    if limits.is_a_cpu:
        return boxes <= _MOST_BOXES_ON_A_CPU and boxes * most <= _MOST_PAIRS_ON_A_CPU
    return boxes <= 32 * _WORDS * _BLOCK and boxes * most <= _MOST_PAIRS


def build(step: Step, target: Target) -> Launch:
    source: T.Suppression = step.primitive
    *grid, length = source.order.shape
    shader, most = Shader(step, _BLOCK), step.output.shape[-1] - 1
    for name, kind, count in (
        ("suppressed", "uint", _WORDS * _BLOCK), ("boxes", "vec4", _BLOCK), ("numbers", "int", _BLOCK),
        ("clashes", "uvec4", _BLOCK), ("chosen", "vec4", _BLOCK + _UNROLLED), ("counts", "int", 2),
    ):  # fmt: skip
        shader.shared(name, kind, count)
    line = ir.unflatten(ir.variable("group", ir.product(grid)), grid)
    shader.line(_OVERLAPS)
    with shader.block("int number_of(int group, int any_rank)"):
        rank = shader.index("rank", f"min(any_rank, {shader.size(length - 1)})", length)
        shader.line(f"return {shader.value(step.read(source.order, (*line, rank)))};")
    with shader.block("vec4 box_of(int group, int number)"):
        corners = [step.read(source.corners, (line[0], ir.variable("number", length), n)) for n in range(4)]
        shader.line(f"return {shader.quad(corners)};")
    with shader.main(ir.product(grid)):
        shader.line(f"float limit = {shader.value(step.read(source.overlap, ()))};")
        shader.line(f"int eligible = {shader.value(step.read(source.eligible, line))};\nint total = 0;")
        with shader.block(f"for (int word = 0; word * {32 * _BLOCK} < eligible; word++)"):
            shader.line(f"suppressed[word * {_BLOCK} + thread] = 0u;")
        with shader.block(f"for (int first = 0; first < eligible; first += {_BLOCK})"):
            shader.line(f"bool has_room = total < {shader.size(most)};")
            _compare_within_a_block(shader)
            with shader.block("if (has_room && (thread == 0))"):
                _choose(shader, line, most)
            shader.line("barrier();\nint fresh = has_room ? counts[0] : 0;\ntotal += fresh;")
            with shader.block(f"if ((fresh > 0) && (total < {shader.size(most)}))"):
                _suppress_later_boxes(shader)
        with shader.block("if (thread == 0)"):
            shader.store((*line, ir.as_index(most)), ir.placeholder("total", dtypes.INT32))
    return shader.launch(16 * ir.product(grid) * length * ir.minimum(most, 1024))


def _bit_of(rank: str) -> tuple[str, str]:
    """Code for the word and the mask that say whether one of this thread's boxes is suppressed."""
    return f"suppressed[{rank} / {32 * _BLOCK} * {_BLOCK} + thread]", f"(1u << uint(({rank} / {_BLOCK}) & 31))"


def _compare_within_a_block(shader: Shader) -> None:
    """Fill `numbers`, with -1 for a box that is out, and for each other box the later ones that it would suppress."""
    word, mask = _bit_of("first")
    shader.line(f"bool is_alive = has_room && (first + thread < eligible) && (({word} & {mask}) == 0u);")
    shader.line("int number = -1;\nvec4 own = vec4(0.0);")
    with shader.block("if (is_alive)"):
        shader.line("number = number_of(group, first + thread);\nown = box_of(group, number);")
    shader.line("numbers[thread] = number;\nboxes[thread] = own;\nbarrier();")
    with shader.block("if (is_alive)"):
        shader.line("uvec4 later = uvec4(0u);")
        with (
            shader.block(f"for (int other = thread + 1; other < min({_BLOCK}, eligible - first); other++)"),
            shader.block("if ((numbers[other] >= 0) && may_overlap(own, boxes[other], limit))"),
        ):
            shader.line("uint bit = overlaps(own, boxes[other], limit) ? (1u << uint(other & 31)) : 0u;")
            shader.line(f"later = later | uvec4({', '.join(f'(other / 32 == {n}) ? bit : 0u' for n in range(4))});")
        shader.line("clashes[thread] = later;")
    shader.line("barrier();")


def _choose(shader: Shader, line: tuple[ir.Expr, ...], most: ir.Size) -> None:
    shader.line("uvec4 lost = uvec4(0u);\nint taken = 0;")
    with shader.block(f"for (int n = 0; n < min({_BLOCK}, eligible - first); n++)"):
        shader.line("uint word = (n < 64) ? ((n < 32) ? lost.x : lost.y) : ((n < 96) ? lost.z : lost.w);")
        shader.line("int box = numbers[n];")
        with shader.block(
            f"if ((box >= 0) && (((word >> uint(n & 31)) & 1u) == 0u) && (total + taken < {shader.size(most)}))"
        ):
            shader.store((*line, shader.index("place", "total + taken", most)), ir.placeholder("box", dtypes.INT32))
            shader.line("lost = lost | clashes[n];\nchosen[taken] = boxes[n];\ntaken += 1;")
    shader.line("// The loop over the chosen boxes is unrolled, so the last is repeated.")
    shader.line("\n".join(f"chosen[taken + {n}] = chosen[max(taken - 1, 0)];" for n in range(_UNROLLED - 1)))
    shader.line("counts[0] = taken;")


def _suppress_later_boxes(shader: Shader) -> None:
    word, mask = _bit_of("rank")
    with (
        shader.block(f"for (int rank = first + {_BLOCK} + thread; rank < eligible; rank += {_BLOCK})"),
        shader.block(f"if (({word} & {mask}) == 0u)"),
    ):
        shader.line("vec4 candidate = box_of(group, number_of(group, rank));\nbool is_out = false;")
        with shader.block(f"for (int n = 0; (n < fresh) && !is_out; n += {_UNROLLED})"):
            near = " + ".join(f"int(may_overlap(chosen[n + {n}], candidate, limit))" for n in range(_UNROLLED))
            shader.line(f"int end = (({near}) > 0) ? min(n + {_UNROLLED}, fresh) : n;")
            with shader.block("for (int other = n; other < end; other++)"):
                shader.line("is_out = is_out || overlaps(chosen[other], candidate, limit);")
        shader.line(f"{word} = {word} | (is_out ? {mask} : 0u);")
