"""Nearest neighbours, a block of distances at a time."""

from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import Curvature, as_rows, check_points, optional_curvature
from fmgnn_fast.ops._distances import cdist, dist

# A block's rows and columns. On the CPU it stays in cache; a GPU wants few launches.
_CPU_BLOCK = 256, 4096
_GPU_BLOCK = 4096, 4096


class Neighbors(NamedTuple):
    indices: Tensor
    distances: Tensor


def knn(x: Tensor, y: Tensor, count: int, k: Curvature | None = None) -> Neighbors:
    """For each point of `x [..., d]`, the `count` nearest rows of `y [K, d]`, nearest first.

    Both results are `[..., count]`, and the distances are differentiable. `[N, K]` is never held.
    """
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
        blocks = points.split(rows * max(1, columns // max(1, len(y))))
        nearest = torch.cat([_search(some, y.split(columns), count, k) for some in blocks])
    # The gradients of a point's pairs are summed before they are rounded to a half.
    wide = torch.promote_types(x.dtype, torch.float32)
    points, y = points.to(wide), y.to(wide)
    # One gather for all rows if y needs a gradient, since each gather's is as large as y.
    step = len(points) if y.requires_grad and torch.is_grad_enabled() else rows
    parts = zip(points.split(step or 1), nearest.split(step or 1), strict=True)
    distances = [dist(some[:, None], y[chosen], k) for some, chosen in parts]
    shape = *x.shape[:-1], count
    return Neighbors(nearest.view(shape), torch.cat(distances).to(x.dtype).view(shape))


def _search(x: Tensor, blocks: tuple[Tensor, ...], count: int, k: Tensor | None) -> Tensor:
    # Distances rounded to a half would tie.
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    best, nearest, first = x[:, :0], x[:, :0].long(), 0
    for block in blocks:
        values, places = cdist(x, block, k).topk(min(count, len(block)), largest=False)
        best, kept = torch.cat([best, values], 1).topk(count, largest=False)
        nearest = torch.cat([nearest, places + first], 1).gather(1, kept)
        first += len(block)
    return nearest
