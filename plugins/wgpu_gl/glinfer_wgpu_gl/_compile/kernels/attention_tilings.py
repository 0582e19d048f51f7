"""Chooses how flash attention divides queries among workgroups and threads, within a device's limits."""

from typing import NamedTuple

from glinfer import tensor as T
from glinfer.ir import Size
from glinfer_wgpu_gl._target import Limits

#: Eight threads share a query. Each scores four keys of a tile, and sums every eighth vector of the result.
TEAM = 8
KEYS = 4 * TEAM
#: Teams in a workgroup and queries for each, best first. The 32 teams are for a small register budget.
_SHAPES = ((16, 4), (16, 2), (16, 1), (32, 1), (8, 1), (4, 1))


class AttentionTiling(NamedTuple):
    teams: int  # in a workgroup
    each: int  # queries for each team
    prefetches: bool  # whether the next tile is loaded into registers while this one is used


def pitch(width: Size) -> int:
    """The vectors in a row of a shared tile. The number is odd, which avoids bank conflicts between rows."""
    return (int(width) + 3) // 4 | 1


def choose_tiling(source: T.Attention, heads: int, queries: int, limits: Limits) -> AttentionTiling | None:
    """The best tiling within the limits, or None if there is none.

    Where all exceed the register budget, it is the one with the fewest registers: the alternative is a stored score
    matrix, whose memory grows with the square of the length.
    """
    depth, width = int(source.q.shape[-1]), int(source.v.shape[-1])

    def fits(teams: int, each: int) -> bool:
        vectors = teams * each * (pitch(depth) + TEAM + 1 + TEAM // 4) + KEYS * pitch(max(depth, width))
        return 16 * vectors <= limits.shared_bytes and teams * TEAM <= limits.invocations

    def fills_the_gpu(teams: int, each: int) -> bool:
        tiles = -(-queries // (teams * each))
        return each == 1 or (heads * tiles >= 2 * limits.cores and tiles * teams * each <= 1.2 * queries)

    def registers(tiling: AttentionTiling) -> int:
        """An estimate of a thread's registers, fitted to Intel's compiler."""
        sums, copied = -(-width // (4 * TEAM)), -(-max(depth, width) // tiling.teams)
        return 25 + tiling.each * (12 + 8 * sums) + (11 if tiling.prefetches else 4) * copied

    shapes = [shape for shape in _SHAPES if fits(*shape) and fills_the_gpu(*shape)]
    tilings = [AttentionTiling(*shape, prefetches) for shape in shapes for prefetches in (True, False)]
    return min(tilings, key=lambda tiling: max(registers(tiling), limits.registers), default=None)
