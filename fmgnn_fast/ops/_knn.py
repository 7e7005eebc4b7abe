"""Nearest neighbours, a block of distances at a time."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, as_rows, check_points, optional_curvature
from fmgnn_fast.ops._distances import cdist, dist
from fmgnn_fast.ops._embedding import checked_pairs

# A block's rows and columns. On the CPU it stays in cache; a GPU wants few launches.
_CPU_BLOCK = 256, 4096
_GPU_BLOCK = 4096, 4096

Distance = Callable[..., Tensor]  # of x, y and k


class Neighbors(NamedTuple):
    indices: Tensor
    distances: Tensor


def knn(
    x: Tensor, y: Tensor, count: int, k: Curvature | None = None, *, exclude: Tensor | None = None
) -> Neighbors:
    """For each point of `x [..., d]`, the `count` nearest rows of `y [K, d]`, nearest first.

    Both results are `[..., count]`, and the distances are differentiable. `[N, K]` is never held.
    Row j of `y` is passed over for point i of `x`, counted in row-major order, if `exclude [2, E]`
    holds `(i, j)`. Where fewer than `count` rows remain, the rest have index -1 and distance inf.
    """
    return nearest_by(dist, cdist, x, y, count, k, exclude)


def nearest_by(
    dist: Distance,
    cdist: Distance,
    x: Tensor,
    y: Tensor,
    count: int,
    k: Curvature | None,
    exclude: Tensor | None,
) -> Neighbors:
    """`knn` in the space that has these two functions."""
    _checks.check_floats(x=x, y=y)
    check_points("x", x)
    _checks.check_shape("y", y, y.shape[1:] == x.shape[-1:], "[K, d], as wide as x")
    if not isinstance(count, int | Integral):
        raise TypeError(f"count must be an integer, got {count!r}")
    if not 0 <= count <= len(y):
        raise ValueError(f"count must be from 0 to the {len(y)} rows of y, got {count}")
    count, k, points = int(count), optional_curvature(k, x), as_rows(x)
    rows, columns = _CPU_BLOCK if x.is_cpu else _GPU_BLOCK
    if not x.is_cpu:  # few points take wider blocks, so that a launch still fills the card
        columns = max(columns, rows * columns // max(1, len(points)))
    columns = max(columns, 4 * count)
    with torch.no_grad():
        height = rows * max(1, columns // max(1, len(y)))
        blocks = zip(points.split(height), _by_block(exclude, points, y, height), strict=True)
        nearest = torch.cat(
            [_search(cdist, *block, y.split(columns), count, k) for block in blocks]
        )
    # The gradients of a point's pairs are summed before they are rounded to a half.
    wide = torch.promote_types(x.dtype, torch.float32)
    points, y = points.to(wide), y.to(wide)
    # One gather for all rows if y needs a gradient, since each gather's is as large as y.
    step = len(points) if y.requires_grad and torch.is_grad_enabled() else rows
    parts = zip(points.split(step or 1), nearest.split(step or 1), strict=True)
    distances = [dist(some[:, None], y[chosen], k) for some, chosen in parts]
    found, shape = torch.cat(distances).to(x.dtype), (*x.shape[:-1], count)
    if exclude is not None:
        found = found.masked_fill(nearest < 0, math.inf)
    return Neighbors(nearest.view(shape), found.view(shape))


def _by_block(exclude: Tensor | None, x: Tensor, y: Tensor, height: int) -> list[Tensor | None]:
    """For each block of `height` points, its exclusions `[2, E]`, with rows counted within it."""
    blocks = max(1, -(-len(x) // height))
    if exclude is None:
        return [None] * blocks
    rows, columns = checked_pairs("exclude", exclude, x, y)
    block, order = (rows // height).sort()
    sizes = block.bincount(minlength=blocks).tolist()
    return list(torch.stack([rows % height, columns])[:, order].split(sizes, 1))


def _search(
    cdist: Distance,
    x: Tensor,
    exclude: Tensor | None,
    blocks: tuple[Tensor, ...],
    count: int,
    k: Tensor | None,
) -> Tensor:
    # Distances rounded to a half would tie.
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    best, nearest, first = x[:, :0], x[:, :0].long(), 0
    for block in blocks:
        distances = cdist(x, block, k)
        if exclude is not None:
            rows, columns = exclude[:, (exclude[1] >= first) & (exclude[1] < first + len(block))]
            distances[rows, columns - first] = math.inf
        values, places = distances.topk(min(count, len(block)), largest=False)
        best, kept = torch.cat([best, values], 1).topk(count, largest=False)
        nearest = torch.cat([nearest, places + first], 1).gather(1, kept)
        first += len(block)
    return nearest if exclude is None else nearest.masked_fill(best == math.inf, -1)
