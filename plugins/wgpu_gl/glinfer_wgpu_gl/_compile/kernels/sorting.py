"""The Sort kernels, which are also top-k selection: a bitonic network over tiles, and then at most three merges.

They move records of unsigned words: a key that orders as its element does, and then the element's position. No two
records are equal, so the order is stable. A run keeps only the records that can still be among the first `count`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from glinfer import dtypes, ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.ir import Expr, Primitive, Size, Tensor
from glinfer_wgpu_gl._compile.kernels.workgroup import largest_workgroup, power_of_two
from glinfer_wgpu_gl._compile.shader import Launch, Shader
from glinfer_wgpu_gl._target import Target

#: Records of three words fill 12 of the 16 KiB of shared memory that every device has.
_TILE = 1024
#: The last merge takes all the runs that are left. After two others that is at most 2,048, which its loop can afford.
_MERGES, _USUAL_WAYS, _MOST_WAYS = 3, 12, 32
_THREADS = 128


@dataclass(frozen=True, eq=False)
class SortTiles(Primitive):
    """Makes a sorted run of each `width` elements of `keys`, which is [..., length, words].

    Runs lie in [..., places, words + 1]. The step that `is_last` has one run in a row, and gives only its positions.
    """

    reads_once = True
    keys: Tensor
    count: Size
    width: int
    is_last: bool


@dataclass(frozen=True, eq=False)
class MergeRuns(Primitive):
    """Merges each `ways` runs into one. Each run stands for `width` of a row's `length` elements."""

    runs: Tensor
    length: Size
    count: Size
    width: int
    ways: int
    is_last: bool


def rewrite(tensor: Tensor, target: Target) -> Tensor:
    sort = tensor.source
    assert isinstance(sort, T.Sort)
    keys, length, count = _keys(sort.x, sort.descending), sort.x.shape[-1], sort.count
    width = min(max(power_of_two(ir.upper_bound(length)), 2), _TILE)
    tiles = -(-min(ir.upper_bound(length), 2**31) // width)
    merges = next((n for n in range(_MERGES) if tiles <= _USUAL_WAYS**n), _MERGES)

    def runs_of(source: Primitive, width: int) -> Tensor:
        pitch = _pitch(count, width)
        places = length if pitch == width else ir.ceil_div(length, width) * pitch
        return Tensor((*tensor.shape[:-1], places, keys.shape[-1] + 1), dtypes.UINT32, source)

    source: Primitive = SortTiles(keys, count, width, merges == 0)
    for left in range(merges, 0, -1):
        ways = tiles if left == 1 else min(math.ceil(tiles ** (1 / left)), _MOST_WAYS)
        source = MergeRuns(runs_of(source, width), length, count, width, ways, left == 1)
        width, tiles = width * ways, -(-tiles // ways)
    order = Tensor(tensor.shape, dtypes.INT32, source)
    order.bounds = tensor.bounds
    return order


def _pitch(count: Size, width: int) -> int:
    """The places that a run takes."""
    return max(min(ir.upper_bound(count), width), 1)


def _keys(x: Tensor, descending: bool) -> Tensor:
    """Each element as one or two words, the high one first, whose unsigned order is the wanted one."""
    dtype, sign = dtypes.compute_type(x.dtype), ir.const(2**31, dtypes.UINT32)

    def word(*i: Expr) -> Expr:
        value = x[i[:-1]]
        if dtype.kind == "f":
            bits = T.bitcast(value, dtypes.UINT32)
            key = T.where(T.isnan(value), 2**32 - 1, T.where(bits > sign, ~bits, bits | sign))  # -0 counts as 0
        else:
            high = T.cast(value >> 32 if dtype.itemsize == 8 else value, dtypes.UINT32)
            key = T.where(i[-1] == 0, high ^ sign if dtype.kind == "i" else high, T.cast(value, dtypes.UINT32))
        result: Expr = ~key if descending else key
        return result

    return T.map((*x.shape, 2 if dtype.itemsize == 8 else 1), word, dtypes.UINT32)


def _precedes(a: Sequence[str], b: Sequence[str]) -> str:
    if len(a) == 1:
        return f"({a[0]} < {b[0]})"
    return f"(({a[0]} < {b[0]}) || (({a[0]} == {b[0]}) && {_precedes(a[1:], b[1:])}))"


def _store(shader: Shader, step: Step, outer: Sequence[Expr], place: str, record: Sequence[str]) -> None:
    at = shader.index("destination", place, step.output.shape[len(outer)])
    if step.primitive.is_last:
        shader.store((*outer, at), shader.index("position", f"int({record[-1]})", 2**31))
    else:
        for word, code in enumerate(record):
            shader.store((*outer, at, ir.as_index(word)), ir.placeholder(code, dtypes.UINT32))


def build_tiles(step: Step, target: Target) -> Launch:
    sort: SortTiles = step.primitive
    *outer_shape, length, words = sort.keys.shape
    width, tiles = sort.width, ir.ceil_div(length, sort.width)
    grid, slots = (*outer_shape, tiles), max(width, 2 * _THREADS)  # short rows share a workgroup
    jobs, threads = ir.product(grid), min(slots // 2, largest_workgroup(target.limits))
    arrays = [*(f"keys{n}" for n in range(words)), "positions"]
    shader = Shader(step, threads)
    for name in arrays:
        shader.shared(name, "uint", slots)

    def locate() -> tuple[Sequence[Expr], Expr, Expr]:
        """The row, the tile and the place in it of the variable `slot`."""
        shader.line(f"int any_job = group * {slots // width} + (slot >> {width.bit_length() - 1}u);")
        *outer, tile = ir.unflatten(shader.index("job", f"min(any_job, {shader.size(jobs - 1)})", jobs), grid)
        return outer, tile, shader.index("place", f"slot & {width - 1}", width)

    each_slot = f"for (int slot = thread; slot < {slots}; slot += {threads})"
    with shader.main(ir.ceil_div(jobs, slots // width)):
        with shader.block(each_slot):
            outer, tile, place = locate()
            at = tile * width + place
            for word in range(words):  # what lies past the end of a row sorts last
                key = T.where(at < length, step.read(sort.keys, (*outer, at, word)), 2**32 - 1)
                shader.line(f"{arrays[word]}[slot] = {shader.value(key)};")
            shader.line(f"positions[slot] = uint({shader.value(at)});")
        shader.line("barrier();")
        shader.line(f"int kept = min({shader.size(sort.count)}, {width});")
        _bitonic_top_k(shader, arrays, f"min({shader.size(length)}, {width})", slots, threads)
        with shader.block(each_slot):
            outer, tile, place = locate()
            inside = shader.value(tile * width + place < length)
            with shader.block(f"if ((any_job < {shader.size(jobs)}) && (place < kept) && {inside})"):
                destination = shader.value(tile * _pitch(sort.count, width) + place)
                _store(shader, step, outer, destination, [f"{name}[slot]" for name in arrays])
    return shader.launch(256 * sort.keys.size)


def _bitonic_top_k(shader: Shader, arrays: Sequence[str], length: str, slots: int, threads: int) -> None:
    """Print a network that puts the first `kept` records of each tile in order at its start.

    Runs double in each level. Once they are long enough, a merge drops the worse half, so the work halves too.
    """

    def exchange(pairs: str, partner: str) -> None:
        with shader.block(f"for (int pair = thread; pair < ({slots // 2} >> level) << {pairs}; pair += {threads})"):
            shader.line(f"int start = (pair >> {pairs}) << (level + 1u);")
            shader.line(f"int member = pair & ((1 << {pairs}) - 1);")
            shader.line(partner)
            for name in arrays:
                shader.line(f"uint left_{name} = {name}[left];\nuint right_{name} = {name}[right];")
            with shader.block(f"if {_precedes([f'right_{x}' for x in arrays], [f'left_{x}' for x in arrays])}"):
                for name in arrays:
                    shader.line(f"{name}[left] = right_{name};\n{name}[right] = left_{name};")
        shader.line("barrier();")

    shader.line("uint span = 0u;  // the log of how many records of each run are still in order")
    with shader.block(f"for (uint level = 0u; (1 << level) < {length}; level++)"):
        exchange("span", "int left = start + member;\nint right = start + (1 << level) + (1 << span) - 1 - member;")
        shader.line("int stride = (1 << span) >> 1u;")
        shader.line("uint next = ((1 << span) < kept) ? (span + 1u) : span;")
        with shader.block("for (; stride > 0; stride = stride >> 1u)"):
            shader.line("uint pairs = next - 1u;")
            exchange("pairs", "int left = start + 2 * member - (member & (stride - 1));\nint right = left + stride;")
        shader.line("span = next;")


def build_merge(step: Step, target: Target) -> Launch:
    """Each record finds its own rank, by a binary search of each of the other runs."""
    merge: MergeRuns = step.primitive
    *outer_shape, places, words = merge.runs.shape
    pitch, records = _pitch(merge.count, merge.width), ir.product(merge.runs.shape[:-1])
    runs = ir.ceil_div(merge.length, merge.width)
    shader = Shader(step, _THREADS)

    def read(prefix: str, outer: Sequence[Expr], place: Expr) -> list[str]:
        for word in range(words):
            shader.line(f"uint {prefix}{word} = {shader.value(step.read(merge.runs, (*outer, place, word)))};")
        return [f"{prefix}{word}" for word in range(words)]

    def held(run: str) -> str:
        return f"min(min({shader.size(merge.length)} - {run} * {merge.width}, count), {pitch})"

    with shader.main(ir.ceil_div(records, _THREADS)):
        record = shader.index("record", f"group * {_THREADS} + thread", records)
        *outer, place = ir.unflatten(record, (*outer_shape, places))
        shader.line(f"int count = {shader.size(merge.count)};")
        shader.line(f"int own_run = {shader.value(place // pitch)};")
        shader.line(f"int rank = {shader.value(place % pitch)};")
        with shader.block(f"if ((record < {shader.size(records)}) && (rank < {held('own_run')}))"):
            own = read("own", outer, place)
            shader.line(f"int merged = own_run / {merge.ways};")
            shader.line(f"int end = min((merged + 1) * {merge.ways}, {shader.size(runs)});")
            with shader.block(f"for (int other = merged * {merge.ways}; (other < end) && (rank < count); other++)"):
                shader.line("int low = 0;")
                shader.line(f"int high = (other == own_run) ? 0 : {held('other')};")
                with shader.block("while (low < high)"):
                    shader.line("int middle = (low + high) >> 1u;")
                    rival = read("rival", outer, shader.index("probe", f"other * {pitch} + middle", places))
                    shader.line(f"bool ahead = {_precedes(rival, own)};")
                    shader.line("low = ahead ? (middle + 1) : low;\nhigh = ahead ? high : middle;")
                shader.line("rank += low;")
            with shader.block("if (rank < count)"):
                wider = 0 if merge.is_last else _pitch(merge.count, merge.width * merge.ways)
                _store(shader, step, outer, f"merged * {wider} + rank", own)
    return shader.launch(64 * min(merge.ways, _MOST_WAYS) * records)
