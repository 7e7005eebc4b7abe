"""coreset_readout in one launch each way: lift, distances and attention, a tile of nodes at a time.

A tile's distances `[M, rows, K]` are too many for registers. They pass from one stage to the next
through a buffer that the program reuses for all its tiles, so it does not grow with N.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.attention import attend, attend_back
from .formulas.point_ops import LIFT, lift, lift_back
from .formulas.radial import load_curvature
from .formulas.skeleton import RowShape
from .formulas.stereographic_pairs import GEODESIC
from .fragments import ROWS
from .language import accumulate, condition, inline
from .launch import blocks, dense, multiprocessors, planned, working_dtype
from .pair_plan import (
    PROGRAMS_PER_MULTIPROCESSOR,
    PairTile,
    Workspace,
    launch_tiles,
    others_at,
    own_scratch,
    prepare,
    resident_programs,
)
from .pair_reduction import STORE, reduce_pairs
from .pair_tile_back import gradient_stage, no_adjoints
from .row_kernel import RowCall
from .row_tile import RowTile, row_pass, vectors_of

_CACHE_BYTES = 320 * 1024  # a multiprocessor's share


@dataclass(frozen=True)
class _Stage:
    shape: RowShape
    tile: RowTile


@dataclass(frozen=True)
class _Plan:
    manifolds: int
    columns: int
    distances: PairTile
    lift: _Stage
    lift_back: _Stage
    attend: _Stage  # forward or backward


@inline
def _lift(
    v: tl.tensor, count: tl.tensor, k: tl.tensor, points: tl.tensor, PLAN: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = PLAN.distances.width
    params, sources = (k.to(points.dtype.element_ty),), ((v, PLAN.manifolds * WIDTH),)
    targets = ((points, WIDTH),)
    row_pass(lift, params, sources, targets, None, count, PLAN.lift.shape, PLAN.lift.tile, "", ())
    tl.debug_barrier()


@inline
def _lift_back(
    v: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    d_points: tl.tensor,
    d_v: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    SHAPE: tl.constexpr = PLAN.lift_back.shape
    TILE: tl.constexpr = PLAN.lift_back.tile
    STRIDE: tl.constexpr = PLAN.manifolds * TILE.width
    params = (k.to(d_points.dtype.element_ty),)
    sources, targets = ((v, STRIDE), (d_points, TILE.width)), ((d_v, STRIDE),)
    return row_pass(lift_back, params, sources, targets, None, count, SHAPE, TILE, "", ())[0]


@inline
def _attend(distances: tl.tensor, result: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> None:
    """Runs the attention on a tile's distances.

    Backward works in place: a thread reads an element of every source before it writes any.
    """
    STAGE: tl.constexpr = PLAN.attend
    K: tl.constexpr = PLAN.columns
    rows, e = vectors_of(distances, K, PLAN.manifolds, ROWS * K), ((result, K),)
    if STAGE.shape.backward:
        row_pass(attend_back, (), rows + e, rows, None, count, STAGE.shape, STAGE.tile, "", ())
    else:
        row_pass(attend, (), rows, e, None, count, STAGE.shape, STAGE.tile, "", ())


@triton.jit(do_not_specialize=["rows"])
def readout_kernel(
    v: tl.tensor,
    coreset: tl.tuple,
    k: tl.tensor,
    result: tl.tensor,  # forward's output, backward's incoming gradient
    points: tl.tensor,  # [programs, rows, d]
    distances: tl.tensor,  # [programs, M, rows, K]
    d_v: tl.tensor,
    d_points: tl.tensor,  # like points
    workspace: tl.tuple,
    rows: tl.int64,
    PLAN: tl.constexpr,
) -> None:
    TILE: tl.constexpr = PLAN.distances
    BACKWARD: tl.constexpr = PLAN.attend.shape.backward
    M: tl.constexpr = PLAN.manifolds
    K: tl.constexpr = PLAN.columns
    program = tl.program_id(0).to(tl.int64)
    points += program * ROWS * TILE.width
    distances += program * M * ROWS * K
    first = program * ROWS
    while condition(first < rows, disable_licm=True):
        count = tl.minimum(rows - first, ROWS).to(tl.int32)
        # M stages of distances, the attention, then M of gradients. As branches of one loop they
        # share no addresses, which in a straight line the compiler would keep, and spill.
        for stage in tl.range(M + 1 + M * BACKWARD, disable_licm=True):
            if stage == M:
                _attend(distances, result + first * K, count, PLAN)
            else:
                m = tl.cast(stage % (M + 1), tl.int64)
                at, curvature = (first * M + m) * TILE.width, load_curvature(k + m)
                others = others_at(coreset, m, K, 0, K, TILE)
                x = (points, TILE.width, count, TILE.width)
                own = (distances + m * (ROWS * K), K, count, K)
                _lift(v + at, count, curvature, points, PLAN)
                if stage < M:
                    reduce_pairs(own, x, others, k + m, (), (), TILE)
                elif BACKWARD:
                    scratch = own_scratch(workspace, program, ROWS, K, TILE)
                    d_y = workspace[4] + (program * M + m) * K * TILE.width
                    d_x = d_points + program * ROWS * TILE.width
                    d_k = workspace[5] + (program * M + m) * 2
                    adjoints, gradients = no_adjoints(), (d_x, d_y, d_k, False)
                    for part in tl.static_range(TILE.stages):
                        adjoints = gradient_stage(
                            part, adjoints, own, x, others, k + m, scratch, gradients, TILE
                        )
                    through_lift = _lift_back(v + at, count, curvature, d_x, d_v + at, PLAN)
                    if TILE.needs_k:
                        accumulate(d_k, through_lift, count > 0)
            tl.debug_barrier()
        first += tl.num_programs(0) * ROWS


def forward(v: Tensor, coreset: Tensor, k: Tensor, attention: str) -> Tensor:
    out = v.new_empty(v.shape[0], coreset.shape[0])
    _run(dense(v), _lifted(v, coreset, k).forward(), k, attention, out)
    return out


def backward(
    grad: Tensor, needs: Sequence[bool], v: Tensor, coreset: Tensor, k: Tensor, attention: str
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    lifted, d_v = _lifted(v, coreset, k), v.new_empty(v.shape)
    # The lifted coreset depends on k, so the gradient in k needs the one in y.
    wanted = (needs[1] or needs[2], needs[2])
    sums = _run(dense(v), lifted.forward(), k, attention, dense(grad), d_v, wanted)
    if sums is None:
        return d_v, None, None
    of_coreset = lifted.backward(sums[0].transpose(0, 1), ("x", "k"))
    return d_v, of_coreset["x"][:, 0], None if sums[1] is None else sums[1] + of_coreset["k"]


def _cached_programs(v: Tensor, floats_each: int) -> int:
    """Counts the programs whose distances fit in an H100's L2 cache.

    There are at least two for each multiprocessor.
    """
    return max(_CACHE_BYTES // (4 * floats_each), 2) * multiprocessors(v.device)


def _lifted(v: Tensor, coreset: Tensor, k: Tensor) -> RowCall:
    """The call that lifts the coreset onto each manifold, with its registers fixed.

    Left to itself, Triton 3.6's assembler would spill in backward to stay at 72 registers.
    """
    x = coreset.to(working_dtype(v))[:, None]
    return RowCall(op=LIFT, result_dims=3, x=x, k=k, registers=128)


def _run(
    v: Tensor,
    lifted: Tensor,
    k: Tensor,
    attention: str,
    result: Tensor,
    d_v: Tensor | None = None,
    needs: tuple[bool, bool] | None = None,
) -> tuple[Tensor, Tensor | None] | None:
    """Forward, or with `d_v` backward. Returns the gradients of `lifted` and `k`, if needed."""
    y = dense(lifted.transpose(0, 1))
    (rows, manifolds, width), columns = v.shape, y.shape[1]
    plan = _plan(rows, y.shape, y.dtype, attention, needs)
    tile = plan.distances
    sizes = ROWS.value, columns, manifolds, tile
    floats_each = manifolds * ROWS.value * columns + Workspace.floats_each(*sizes)
    sharing = PROGRAMS_PER_MULTIPROCESSOR if d_v is None else tile.sharing_in_backward
    resident = resident_programs(v, floats_each, result.numel(), sharing)
    programs = min(blocks(rows, ROWS.value), resident)
    programs = min(programs, _cached_programs(v, ROWS.value * (manifolds * columns + width)))
    points = y.new_empty(programs, ROWS.value, width)
    distances = y.new_empty(programs, manifolds, ROWS.value, columns)
    workspace = None if d_v is None else Workspace.allocate(y, programs, *sizes)
    of_backward = (d_v, torch.empty_like(points), tuple(workspace)) if workspace else (None,) * 3
    tensors = (v, prepare(y, k, tile), k, result, points, distances, *of_backward)
    launch_tiles(readout_kernel, programs, *tensors, rows, plan, sharing=sharing)
    if workspace is None or not tile.needs_y:
        return None
    return workspace.d_y.sum(0), workspace.d_scalars[..., 0].sum(0) if tile.needs_k else None


@planned
def _plan(
    rows: int, of_y: torch.Size, dtype: torch.dtype, attention: str, needs: tuple[bool, bool] | None
) -> _Plan:
    """Chooses the tile and the stages.

    Backward has `needs`. The tile meets the lifted nodes, which have the dtype of y.
    """
    manifolds, columns, width = of_y
    x, y = (torch.empty(size, dtype=dtype, device="meta") for size in ((rows, width), of_y))
    # Only in few dimensions are nodes often close to a landmark, so that a third part pays.
    tile = PairTile.plan(GEODESIC, STORE, x, y, needs, most_parts=3 if width <= 8 else 2)
    backward = needs is not None

    def stage(shape: RowShape, width: int) -> _Stage:
        # With the coreset's item size a node is lifted by the same sums, so d(c, c) is exactly 0.
        sizes = {"groups": ROWS.value // 2, "steps": 2}
        row_tile = RowTile.plan(shape, width, y.element_size(), double=tile.exact, **sizes)
        if shape.backward and shape.from_x > 1:  # the attention's, whose loads would spill
            row_tile = replace(row_tile, repeats=max(row_tile.repeats // 2, 1))
        return _Stage(shape, row_tile)

    temperature = 0.0 if attention == "mean" else columns**-0.5
    attending = RowShape(manifolds, centered=attention == "centered", temperature=temperature)
    return _Plan(
        manifolds,
        columns,
        tile,
        stage(RowShape(), width),
        stage(RowShape(backward=True), width),
        stage(replace(attending, backward=backward), columns),
    )
