"""The Reduce kernel, which is also pooling, depthwise convolution and GEMV (a matrix-vector product).

A team of threads shares each block of results. Short windows are unrolled over a row of neighbouring results,
whose equal loads the printer then merges, so that each value is fetched once and reused from a register.
"""

import itertools
from dataclasses import dataclass, replace

from glinfer import ir
from glinfer import tensor as T
from glinfer.backend import Step
from glinfer.codegen import loop_iterations
from glinfer.ir import Expr, Reduce, Size, Tensor
from glinfer_wgpu_gl._compile.kernels.workgroup import (
    combine_across,
    is_contiguous,
    largest_workgroup,
    power_of_two_up_to,
)
from glinfer_wgpu_gl._compile.shader import Launch, Shader
from glinfer_wgpu_gl._compile.variants import Ladder, Rewritten, Switch, Work
from glinfer_wgpu_gl._target import MAX_ITERATIONS, Target

_THREADS_PER_CORE = 1024
_MANY_TERMS = 8192
_UNROLLED_TAPS = 11
#: Unrolling stops where it would print more than about this many expression nodes.
_UNROLLED_NODES = 6000


@dataclass(frozen=True)
class _Layout:
    """How a reduction's results and terms are divided among threads."""

    lanes: int  # neighbouring results along the last axis
    row: int  # and along the one before it
    unrolled: int  # consecutive terms in one turn of the loop
    team: Size  # a power of two
    team_is_adjacent: bool  # whether neighbouring threads take neighbouring terms, not neighbouring results


def _most_turns(source: Reduce) -> int:
    return max(MAX_ITERATIONS // (1 + loop_iterations(source.body)), 1)


def is_long(tensor: Tensor, target: Target) -> bool:
    """Whether a reduction needs two passes at any of its sizes."""
    assert isinstance(tensor.source, Reduce)
    terms = ir.lower_bound(ir.product(tensor.source.extents))
    return _needs_two_passes(tensor.source, ir.upper_bound(tensor.size), terms, target)


def _needs_two_passes(source: Reduce, results: int, terms: int, target: Target) -> bool:
    """Whether a workgroup for each result would loop too long, or leave the GPU idle."""
    return (results < 4 * target.limits.cores and terms > _MANY_TERMS) or terms > _most_turns(source) * 32


def in_two_stages(tensor: Tensor, target: Target) -> Tensor:
    """A long reduction as two: one of each chunk of its terms, and one of the chunks' results."""
    source = tensor.source
    assert isinstance(source, Reduce)
    terms, chunk = ir.product(source.extents), min(2048, _most_turns(source) // 8 * 8 or 2)

    def term(index: tuple[Expr, ...], inner: tuple[Expr, ...]) -> Expr:
        position = index[0] * chunk + inner[0]
        at = (*index[1:], *ir.unflatten(position, source.extents))
        value = ir.substitute(source.body, source.axes + source.inner, at)
        return ir.apply("where", position < terms, value, ir.identity_of(source.op, value.dtype))

    chunks = ir.minimum(ir.ceil_div(terms, chunk), 2**31 // chunk)  # an index's limit, which bounds the second stage
    return T.reduce_axes(source.op, T.reduce(source.op, (chunks, *tensor.shape), [chunk], term), [0])


def build(step: Step, target: Target) -> Work:
    source: Reduce = step.primitive
    terms = Ladder(ir.product(source.extents), [_MANY_TERMS, _most_turns(source) * 32])
    return Switch(
        [Ladder(step.output.size, [4 * target.limits.cores - 1]), terms],
        lambda results, terms: _needs_two_passes(source, results, terms, target),
        lambda is_long: Rewritten(lambda x: in_two_stages(x, target)) if is_long else _in_one_pass(step, target),
    )


def _in_one_pass(step: Step, target: Target) -> Work:
    plan = _lay_out(step, target)
    if plan.row == 1:
        return _launch(step, plan, target)
    # A thread takes several rows of a window's results only where enough threads remain.
    each = plan.lanes * target.limits.cores * _THREADS_PER_CORE
    return Switch(
        [Ladder(step.output.size, [2 * each - 1, 4 * each - 1])],
        lambda results: next((n for n in (4, 2) if n <= min(plan.row, results // each)), 1),
        lambda row: _launch(step, replace(plan, row=row), target),
    )


def _launch(step: Step, plan: _Layout, target: Target) -> Launch:
    source: Reduce = step.primitive
    shape, dtype = step.output.shape, source.body.dtype
    block = (*[1] * len(shape), plan.row, plan.lanes)[-len(shape) :] if shape else ()
    grid = [ir.ceil_div(n, size) for n, size in zip(shape, block, strict=True)]
    items, turns = ir.product(grid), ir.product(source.extents) // plan.unrolled
    in_teams = ir.upper_bound(plan.team) > 1
    threads = largest_workgroup(target.limits) if in_teams else 128
    teams = ir.quotient_or_zero(threads, plan.team)
    shader = Shader(step, threads)
    kind = shader.type_name(dtype)
    with shader.main(ir.ceil_div(items, teams)):
        stride = 1 if plan.team_is_adjacent else teams
        shader.line(f"int member = ({_thread_over(shader, stride)}) & {shader.size(plan.team - 1)};")
        team = _thread_over(shader, plan.team) if plan.team_is_adjacent else f"thread & {shader.size(teams - 1)}"
        shader.line(f"int any_item = group * {shader.size(teams)} + ({team});")
        corner = ir.unflatten(shader.index("item", f"min(any_item, {shader.size(items - 1)})", items), grid)
        indices = [
            [i * size + n for i, size, n in zip(corner, block, offsets, strict=True)]
            for offsets in itertools.product(*map(range, block))
        ]
        totals = [f"total{n}" for n in range(len(indices))]
        for total in totals:
            shader.line(f"{kind} {total} = {shader.value(ir.identity_of(source.op, dtype))};")

        def combine(a: str, b: str) -> str:
            return shader.operation(source.op, dtype, [a, b])

        with shader.block(f"for (int turn = member; turn < {shader.size(turns)}; turn += {shader.size(plan.team)})"):
            for tap in range(plan.unrolled):
                inner = ir.unflatten(ir.variable("turn", turns) * plan.unrolled + tap, source.extents)
                at_tap = ir.substitute(source.body, source.inner, inner)
                for total, index in zip(totals, indices, strict=True):
                    shader.line(f"{total} = {combine(total, shader.value(ir.substitute(at_tap, source.axes, index)))};")
        if in_teams:
            combine_across(shader, totals, kind, combine, plan.team, stride, threads)
        with shader.block(f"if (member == 0 && any_item < {shader.size(items)})"):
            _store(shader, shape, plan, indices, [ir.placeholder(total, dtype) for total in totals])
    return shader.launch(2 * step.output.size * ir.product(source.extents))


def _thread_over(shader: Shader, power: Size) -> str:
    return f"thread >> {power.bit_length() - 1}u" if isinstance(power, int) else f"thread / {shader.size(power)}"


def _store(shader: Shader, shape: ir.Shape, plan: _Layout, indices: list[list[Expr]], totals: list[Expr]) -> None:
    for first in range(0, len(totals), plan.lanes):
        with shader.only_if(indices[first][-2] < shape[-2] if plan.row > 1 else ir.as_expr(True)):
            if plan.lanes == 4:
                shader.store_quad(indices[first : first + 4], totals[first : first + 4])
            else:
                shader.store(indices[first], totals[first])


def _lay_out(step: Step, target: Target) -> _Layout:
    source: Reduce = step.primitive
    shape, terms = step.output.shape, ir.product(source.extents)
    results, wanted = step.output.size, target.limits.cores * _THREADS_PER_CORE
    is_small = ir.upper_bound(results * terms) < 4096
    along_terms = ir.hint(terms) >= 16 and is_contiguous(source.body, [i for i in source.inner if i.args][-1])
    budget = 1 if is_small else _UNROLLED_NODES // len(ir.walk(source.body))
    lanes = row = unrolled = 1
    if along_terms:
        unrolled = next(n for n in (8, 4, 1) if ir.known_factor(terms) % n == 0 and (n == 1 or n <= budget))
    elif (
        shape
        and source.body.dtype.itemsize <= 4
        and budget >= 4
        and (ir.known_factor(shape[-1]) % 4 == 0 or ir.hint(shape[-1]) >= 64)
    ):
        lanes = 4
    is_window = len(source.extents) > 1 or ir.upper_bound(terms) <= _UNROLLED_TAPS
    if is_window and isinstance(terms, int) and terms <= _UNROLLED_TAPS**2:
        candidates = [ir.product(source.extents[n:]) for n in range(len(source.extents))]
        unrolled = next((int(n) for n in candidates if n <= min(_UNROLLED_TAPS, budget // lanes)), unrolled)
        if lanes == 4 and len(shape) > 2 and unrolled > 1:
            affordable = min(budget // (lanes * unrolled), ir.hint(shape[-2]))
            row = next((n for n in (4, 2) if n <= affordable), 1)
        if unrolled > 1:
            return _Layout(lanes, row, unrolled, 1, False)
    elif not along_terms and ir.known_factor(terms) % 4 == 0 and budget >= 4 * lanes:
        unrolled = 4  # more loads in flight
    turns, threads = terms // unrolled, largest_workgroup(target.limits)
    filling = ir.quotient_or_zero(wanted * lanes, results)
    if along_terms:
        team = power_of_two_up_to(ir.minimum(ir.maximum(filling, 32), turns), threads)
    else:  # rounded to the nearest, since smaller teams read longer runs of neighbouring results
        team = power_of_two_up_to(ir.minimum(2 * filling // 3, turns), threads // 4)
    # Two passes keep the terms within 32 times the limit.
    least = power_of_two_up_to(ir.ceil_div(terms, _most_turns(source)), 32)
    return _Layout(lanes, row, unrolled, ir.maximum(team * ir.at_most(8, turns), least), along_terms)
