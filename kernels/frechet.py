"""The Fréchet mean by conjugate gradients, in float64. csrc/cpu/frechet.cpp has the method.

A program owns a tile of sets, and takes passes over their points until all have converged. So many
means take one launch. The points of a few large sets are shared out among several programs, which
can only meet between launches. Those take a fixed number of launches of one pass each, which do
nothing once the set has converged. A last launch, with one program for each set, goes on for as
long as is still needed. The host never waits.

Tiles are `[sets, points, width]`, and a set's vectors and numbers keep the other axes with size 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formulas.elementary import reciprocal, root_and_inverse
from .formulas.frechet import adjoint, step_factor, term
from .formulas.radial import conformal, load_curvature
from .language import constant, inline, largest, or_nan, store, total
from .launch import blocks, dense, launch, multiprocessors, power_of_two, tile_size

_MOST_PASSES = tl.constexpr(256)  # spread points by the boundary take 40 in float64
# Between launches each program keeps a record of so many vectors, and then so many numbers.
_VECTORS, _NUMBERS = tl.constexpr(5), tl.constexpr(4)
_LEAST_PART = 2**12  # elements: fewer are not worth a program of their own
_LEAST_SHARED = 2**16  # and a smaller set is not worth a launch for each pass
_SHARED_PASSES = 12  # in float32, all but sets that are spread by the boundary need fewer


@dataclass(frozen=True)
class Tile:
    sets: int
    points: int
    width: int

    @classmethod
    def plan(cls, sets: int, points: int, width: int) -> "Tile":
        """Chooses the tile. On a GPU a thread has four elements, or more in a very wide row."""
        padded = power_of_two(width)
        rows = min(128, max(1, 512 // padded))
        of_set = min(rows, 4 if points <= 12 else rows)
        grown = tile_size(of_set, points, max(1, 2**14 // padded))
        return cls(
            tile_size(rows // of_set, sets, max(1, 2**18 // (grown * padded))), grown, padded
        )

    @property
    def warps(self) -> int:
        return min(16, max(4, self.width // 128))


@inline
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return total(a * b, 2)[:, :, None]


@inline
def _over_points(x: tl.tensor) -> tl.tensor:
    return total(x, 1)[:, None, :]


@inline
def _root(x: tl.tensor) -> tl.tensor:
    return root_and_inverse(x)[0]


@inline
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, other=0)
    return x if x.dtype == tl.float64 else x.to(tl.float32).to(tl.float64)


@inline
def _own_sets(
    sets: tl.tensor, parts: tl.tensor, width: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The program's sets and which of them exist, its columns and which exist, and its part."""
    program = tl.program_id(0).to(tl.int64)
    own = (program // parts * TILE.sets + tl.arange(0, TILE.sets))[:, None, None]
    column = tl.arange(0, TILE.width)[None, None, :]
    return own, own < sets, column, column < width, program % parts


@inline
def _frame(k: tl.tensor, mean: tl.tensor, vector: tl.tensor) -> tl.tuple:
    return k, conformal(k * _dot(mean, mean))[0], _dot(mean, vector)


@inline
def _points(
    operands: tl.tuple, place: tl.tuple, first: tl.tensor, width: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A tile's points and weights, their rows among all points, and which of them exist."""
    x, points = operands[0], operands[1]
    own, live, column, in_row, _ = place
    point = (first + tl.arange(0, TILE.points))[None, :, None]
    row, present = own * points + point, live & (point < points)
    if len(operands) == 2:
        weight = present.to(tl.float64)
    else:
        weight = _read(operands[2] + row, present)
        weight = or_nan(weight >= 0, weight)
    return _read(x + row * width + column, present & in_row), weight, row, present


@inline
def _take_pass(
    operands: tl.tuple,
    place: tl.tuple,
    parts: tl.tensor,
    k: tl.tensor,
    mean: tl.tensor,
    direction: tl.tensor,
    width: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Sums over the program's part of the points.

    They are the direction of descent, the Hessian's product with `direction`, the weight, the
    Hessian's multiple of the identity, and about a quarter of the squared distances.
    """
    frame = _frame(k, mean, direction)
    pulled = tl.full((TILE.sets, TILE.points, TILE.width), 0, tl.float64)
    weights = tl.full((TILE.sets, TILE.points, 1), 0, tl.float64)
    bent, diagonals, spreads, bends = pulled, weights, weights, weights
    first = place[4] * TILE.points
    while first < operands[1]:
        x, weight, _, _ = _points(operands, place, first, width, TILE)
        difference = x - mean
        products = _dot(x, x), _dot(difference, difference), _dot(difference, direction)
        inverse, _, s, along, ratio, slope = term(frame, products)
        of_log, of_hessian = weight * ratio, weight * slope * along
        pulled += of_log * inverse * difference
        bent += of_hessian * inverse * difference
        weights += weight
        diagonals += of_log * (1 - 2 * k * s)
        spreads += of_log * s
        bends += of_hessian * s
        first += parts * TILE.points
    diagonal, spread = _over_points(diagonals), _over_points(spreads)
    descent = 2 * (_over_points(pulled) + k * spread * mean)
    product = diagonal * direction - 2 * k * (_over_points(bent) + k * _over_points(bends) * mean)
    return descent, product, _over_points(weights), diagonal, spread


@inline
def _normalised(sums: tl.tuple) -> tl.tuple:
    """A pass's sums for weights that add up to 1. In the weight's place is the share of a 1."""
    descent, product, weight, diagonal, spread = sums
    share = tl.where(weight == 0, 0.0, reciprocal(weight))
    diagonal = tl.where(weight == 0, 1.0, share * diagonal)
    return share * descent, share * product, share, diagonal, share * spread


@inline
def _step_along(direction: tl.tensor, product: tl.tensor, residual: tl.tensor) -> tl.tuple:
    """Newton's step along the search direction.

    Returns its length, the residual that it leaves, and the multiple of this direction that makes
    the next one conjugate.
    """
    curvature = _dot(direction, product)
    inverse = tl.where(curvature > constant(1e-290, curvature), reciprocal(curvature), 0.0)
    length = _dot(residual, direction) * inverse
    residual -= length * product
    return length, residual, _dot(residual, product) * inverse * -1


@inline
def _advance_mean(
    state: tl.tuple, sums: tl.tuple, k: tl.tensor, is_first: tl.tensor, TOLERANCE: tl.constexpr
) -> tl.tuple:
    """The mean, the search direction and the residual after a pass, and whether to go on."""
    mean, direction, _ = state
    descent, product, _, diagonal, spread = _normalised(sums)
    length, residual, turn = _step_along(direction, product, descent)
    # A bound on the distance that is left once the residual has had a cautious step too.
    residual2, mean2, cautious = _dot(residual, residual), _dot(mean, mean), reciprocal(diagonal)
    step2, mean_inverse = length * length * _dot(direction, direction), conformal(k * mean2)[0]
    left = _root(residual2) * (1 - cautious) + _root(tl.abs(k)) * diagonal * (step2 + residual2)
    goes_on = left > (_root(mean2) * mean_inverse + _root(spread)) * (2 * TOLERANCE)
    step = length * direction + tl.where(goes_on & ~is_first, 0.0, cautious) * residual
    # After a long step the Hessian is another, and the last direction says little.
    direction = residual + tl.where(k * step2 < -0.25, 0.0, turn) * direction
    # μ ⊕ y = μ + ρ(μ) (y - k‖y‖² μ)/(1 - 2k⟨μ, y⟩ + k²‖μ‖²‖y‖²)
    z = k * _dot(step, step)
    factor = step_factor(z, is_first)
    moved_z = z * factor * factor
    below = 1 - 2 * k * factor * _dot(mean, step) + k * mean2 * moved_z
    mean += reciprocal(mean_inverse * below) * (factor * step - moved_z * mean)
    return mean, direction, residual, goes_on


@inline
def _advance_solution(state: tl.tuple, sums: tl.tuple, TOLERANCE: tl.constexpr) -> tl.tuple:
    """The same for backward's system in the Hessian."""
    solution, direction, residual = state
    _, product, share, diagonal, _ = _normalised(sums)
    length, residual, turn = _step_along(direction, product, residual)
    solution += length * share * direction
    cautious = reciprocal(diagonal)
    left = _root(_dot(residual, residual)) * (1 - cautious) * share
    goes_on = left > _root(_dot(solution, solution)) * TOLERANCE
    solution += tl.where(goes_on, 0.0, share * cautious) * residual
    return solution, residual + turn * direction, residual, goes_on


@inline
def _any(flags: tl.tensor) -> tl.tensor:
    return largest(largest(largest(flags.to(tl.int32), 2), 1), 0) > 0


@inline
def _sums_of_parts(
    records: tl.tensor, place: tl.tuple, parts: tl.tensor, width: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Adds up what `_take_pass` gave in each part. `records` points to each set's first."""
    _, live, column, in_row, _ = place
    descent = tl.full((TILE.sets, TILE.points, TILE.width), 0, tl.float64)
    weight = tl.full((TILE.sets, TILE.points, 1), 0, tl.float64)
    product, diagonal, spread = descent, weight, weight
    first = parts * 0
    while first < parts:
        part = (first + tl.arange(0, TILE.points))[None, :, None]
        record, present = records + part * (_VECTORS * width + _NUMBERS), live & (part < parts)
        descent += _read(record + 3 * width + column, present & in_row)
        product += _read(record + 4 * width + column, present & in_row)
        weight += _read(record + _VECTORS * width, present)
        diagonal += _read(record + _VECTORS * width + 1, present)
        spread += _read(record + _VECTORS * width + 2, present)
        first += TILE.points
    vectors = _over_points(descent), _over_points(product)
    return (
        vectors[0],
        vectors[1],
        _over_points(weight),
        _over_points(diagonal),
        _over_points(spread),
    )


@triton.jit(do_not_specialize=["sets", "points", "passes", "parts_before", "parts"])
def frechet_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    k: tl.tensor,
    means: tl.tensor,  # it and the next are None in forward
    grad: tl.tensor,
    out: tl.tensor,  # the means, or in backward the solutions
    before: tl.tensor,  # the records of the launch before, [sets, parts_before, record]
    after: tl.tensor,  # and those of this one, unless it is the last
    sets: tl.int64,
    points: tl.int64,
    passes: tl.int64,  # so far
    parts_before: tl.int64,
    parts: tl.int64,  # 1 in the last launch
    width: tl.constexpr,
    TOLERANCE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place = _own_sets(sets, parts, width, TILE)
    own, live, column, in_row, part = place
    operands = (x, points) if weights is None else (x, points, weights)
    curvature = load_curvature(k)
    curvature = or_nan(curvature <= 0, curvature)
    RECORD: tl.constexpr = _VECTORS * width + _NUMBERS

    # The unknown is the mean, or in backward the solution. A record holds it, the search direction,
    # the residual, a pass's five sums, and last whether the set has converged.
    record, resumed = before + own * parts_before * RECORD, live & (constant(0, own) < passes)
    unknown = _read(record + column, resumed & in_row)
    direction = _read(record + width + column, resumed & in_row)
    residual = _read(record + 2 * width + column, resumed & in_row)
    active = live & (_read(record + RECORD - 1, resumed) == 0)
    if means is not None:
        mean = _read(means + own * width + column, live & in_row)
        incoming = _read(grad + own * width + column, live & ~resumed & in_row)
        incoming *= reciprocal(2 * conformal(curvature * _dot(mean, mean))[0])
        direction, residual = direction + incoming, residual + incoming
    is_unfinished = _any(active)
    sums = _sums_of_parts(record, place, tl.where(is_unfinished, parts_before, 0), width, TILE)

    # Triton 3.6 crashes on a flag that only the loop's condition reads, so this counts to an end.
    end = tl.where(is_unfinished, tl.where(parts == 1, _MOST_PASSES, passes + 1), 0)
    while passes < end:
        if passes > 0:
            state = unknown, direction, residual
            if means is None:
                found = _advance_mean(state, sums, curvature, constant(1, own) == passes, TOLERANCE)
            else:
                found = _advance_solution(state, sums, TOLERANCE)
            unknown, direction, residual = tl.where(active, found[0], unknown), found[1], found[2]
            active &= found[3]
        goes_on = _any(active)
        if goes_on:
            at = unknown if means is None else mean
            sums = _take_pass(operands, place, parts, curvature, at, direction, width, TILE)
        passes, end = passes + 1, tl.where(goes_on, end, 0)

    if parts == 1:
        store(out + own * width + column, unknown, live & in_row)
    else:
        kept = unknown, direction, residual, sums[0], sums[1]
        numbers = sums[2], sums[3], sums[4], (~active).to(tl.float64)
        to = after + (own * parts + part) * RECORD
        for i in tl.static_range(_VECTORS):
            tl.store(to + i * width + column, kept[i], live & in_row)
        for i in tl.static_range(_NUMBERS):
            tl.store(to + _VECTORS * width + i, numbers[i], live)


@triton.jit(do_not_specialize=["sets", "points", "parts"])
def frechet_gradient_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    k: tl.tensor,
    means: tl.tensor,
    solutions: tl.tensor,
    d_x: tl.tensor,
    d_weights: tl.tensor,
    d_k: tl.tensor,  # [sets, parts]
    sets: tl.int64,
    points: tl.int64,
    parts: tl.int64,
    width: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place = _own_sets(sets, parts, width, TILE)
    own, live, column, in_row, part = place
    operands = (x, points) if weights is None else (x, points, weights)
    mean = _read(means + own * width + column, live & in_row)
    solution = _read(solutions + own * width + column, live & in_row)
    frame = _frame(load_curvature(k), mean, solution)
    by_k = tl.full((TILE.sets, TILE.points, 1), 0, tl.float64)
    first = part * TILE.points
    while first < points:
        point, weight, row, present = _points(operands, place, first, width, TILE)
        difference = point - mean
        products = _dot(point, point), _dot(difference, difference), _dot(difference, solution)
        of_vector, of_difference, of_point, by_weight, of_k = adjoint(frame, weight, products)
        gradient = of_vector * solution + of_difference * difference + of_point * point
        store(d_x + row * width + column, gradient, present & in_row)
        if weights is not None:
            store(d_weights + row, by_weight, present)
        by_k += of_k
        first += parts * TILE.points
    tl.store(d_k + own * parts + part, _over_points(by_k), live)


def forward(x: Tensor, weights: Tensor | None, k: Tensor, result: Tensor | None) -> Tensor:
    return _solve(_dense_operands(x, weights, k), None, None, x.dtype)


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    weights: Tensor | None,
    k: Tensor,
    result: Tensor | None,
) -> tuple[Tensor | None, ...]:
    operands, (sets, points, width) = _dense_operands(x, weights, k), x.shape
    if result is None or result.itemsize < 4:  # a half has too few digits
        result = _solve(operands, None, None, torch.float64)
    means, tile = dense(result), Tile.plan(sets, points, width)
    solutions = _solve(operands, means, dense(grad), torch.float64)
    parts = _parts(x, tile, blocks(points, tile.points))
    d_x, d_k = x.new_empty(x.shape), k.new_empty(sets * parts)
    d_weights = None if weights is None else weights.new_empty(weights.shape)
    arguments = (*operands, means, solutions, d_x, d_weights, d_k, sets, points, parts, width, tile)
    launch(frechet_gradient_kernel, blocks(sets, tile.sets) * parts, *arguments, warps=tile.warps)
    return d_x, d_weights, d_k.sum(0, keepdim=True) if needs[2] else None


def _dense_operands(
    x: Tensor, weights: Tensor | None, k: Tensor
) -> tuple[Tensor, Tensor | None, Tensor]:
    return dense(x), None if weights is None else dense(weights), k


def _parts(x: Tensor, tile: Tile, most: int) -> int:
    """Among how many programs each set is shared out, so that they fill the device."""
    sets, points, width = x.shape
    wanted = 8 * multiprocessors(x.device) // max(1, blocks(sets, tile.sets))
    return max(1, min(most, wanted, points * width // _LEAST_PART))


def _solve(
    operands: tuple[Tensor, Tensor | None, Tensor],
    means: Tensor | None,
    grad: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Finds the means, or with `means` and `grad` the solutions of backward's systems."""
    x, _, k = operands
    (sets, points, width), tile = x.shape, Tile.plan(*x.shape)
    is_double = x.dtype == torch.float64
    tolerance = 2.0**-46 if is_double else 2.0**-26 if means is None else 2.0**-22
    # Each program adds up the sums of all parts, which should not outnumber its own points.
    parts = _parts(x, tile, math.isqrt(points)) if points * width > _LEAST_SHARED else 1
    # A pass that is left to one program is the slower the larger the set is.
    shared_passes = (
        0 if parts == 1 else _SHARED_PASSES * (1 + is_double) * (1 + (points * width > 2**22))
    )
    record = _VECTORS.value * width + _NUMBERS.value
    records = [k.new_empty(sets * parts * record if shared_passes else 1) for _ in range(2)]
    out = x.new_empty(sets, width, dtype=dtype)
    for passes in range(shared_passes + 1):
        now = parts if passes < shared_passes else 1
        counts = sets, points, passes, parts if passes else 0, now
        arguments = (*operands, means, grad, out, *records, *counts, width, tolerance, tile)
        launch(frechet_kernel, blocks(sets, tile.sets) * now, *arguments, warps=tile.warps)
        records.reverse()
    return out
