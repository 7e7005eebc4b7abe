"""All distances between two sets of points on the hyperboloid, equal to the row-wise `dist`.

There are two routes. The fast one maps the points to the Poincaré ball of the same radius, where
one `cdist` kernel does the rest. But the ball squeezes far points against its boundary, so rounding
there moves a distance by about `eps x₀`. The direct route is the row kernel's own formula, as
matrix products in float64. It takes the far points, and the rows that hold a very close pair.

Shapes: x is `[B, N, 1 + d]`, y is `[B, K, 1 + d]`, and k, the squared radius, is `[]`.
"""

import math
from collections.abc import Iterable
from itertools import compress, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import _checks, backends, ops
from fmgnn_fast._torch_internals import is_fake
from fmgnn_fast.ops._derivatives import is_beyond_kernels
from fmgnn_fast.ops._precision import widest
from fmgnn_fast.ops._sharding import takes_shards_as

# The row kernel takes `q = cosh(distance/√k) - 1` from x - y where `k q < _CLOSE x₀ y₀`.
_CLOSE = 1 / 1024
# The ball may move a distance by this share of itself.
_TOLERANCE = 2e-5
# The pairs that one step takes. On the CPU they stay in cache; a GPU wants few launches.
_CPU_BLOCK, _GPU_BLOCK = 2**17, 2**23


@takes_shards_as("lorentz.cdist")
def all_pairs(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    """The distances `[B, N, K]`."""
    _checks.check_floats(x=x, y=y)
    k = k.reshape(()).to(x.device)
    if not (_can_branch(x) and x.numel() and y.numel()):
        return _directly(x, y, k)
    return _AllPairs.apply(x, y, k)


class _Space(NamedTuple):
    """What the ball sees of some points. `norm2` and `time` are `[B, N, 1]`."""

    coordinates: Tensor
    norm2: Tensor
    time: Tensor  # the one that belongs to the coordinates
    offset: Tensor  # of the given time from that one

    @staticmethod
    def of(points: Tensor, k: Tensor) -> "_Space":
        given_time, space = points.to(_at_least_float32(points)).split(
            [1, points.shape[-1] - 1], -1
        )
        norm2 = torch.linalg.vector_norm(space, dim=-1, keepdim=True).square()
        time = (k + norm2).sqrt()
        return _Space(space, norm2, time, given_time - time)


class _AllPairs(torch.autograd.Function):
    """Chooses each row's route. Backward computes the distances again, so it keeps no `[N, K]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, k: Tensor) -> Tensor:
        ctx.save_for_backward(x, y, k)
        ctx.backend = backends.backend_for(x, "cdist")
        spaces = _Space.of(x, k), _Space.of(y, k)
        ctx.uses_ball = all(_fits_ball(space, k, x.dtype) for space in spaces)
        if ctx.uses_ball:
            out = _through_ball(*spaces, k)
            ctx.direct_rows = _rows_with_close_pairs(out, *spaces, k)
            out = out.to(x.dtype).detach()  # a view could not be changed in place by the caller
        else:
            out = x.new_empty(*x.shape[:2], y.shape[1])
            ctx.direct_rows = torch.arange(x.shape[1], device=x.device)
        for rows, columns in _tiles(ctx.direct_rows, y):
            out[:, rows, columns] = _directly(x[:, rows], y[:, columns], k)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        with backends.use_backend(ctx.backend):
            if is_beyond_kernels(grad):
                return torch.func.vjp(_directly, *inputs)[1](grad)
            # The tiles' gradients are summed before they are rounded to a half.
            x, y, k = leaves = [
                given.detach().to(_at_least_float32(given)).requires_grad_(needed)
                for given, needed in zip(inputs, ctx.needs_input_grad, strict=True)
            ]
            grad, rows = grad.to(x.dtype), ctx.direct_rows
            if ctx.uses_ball:
                _back_through_ball(x, y, k, grad.index_fill(1, rows, 0) if len(rows) else grad)
            else:
                for leaf in leaves:
                    leaf.grad = torch.zeros_like(leaf) if leaf.requires_grad else None
            _back_directly(x, y, k, grad, rows)
        return x.grad, y.grad, k.grad


def _directly(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    dtype, wide = x.dtype, widest(x)
    x, y, k = x.to(wide), y.to(wide), k.to(wide)
    x_time, y_time = x[..., :1], y[..., :1].mT
    times, lag = x_time * y_time, x_time - y_time
    kq = times - x[..., 1:] @ y[..., 1:].mT - k
    close = (kq < _CLOSE * times) & (lag.square() < times)
    if not _can_branch(x) or close.any():
        apart = ops.cdist(x[..., 1:], y[..., 1:])
        kq = torch.where(close, (apart - lag) * (apart + lag) / 2, kq)
    equal = kq <= 0  # distance 0, with gradient 0
    q = kq.masked_fill(equal, 1) / k
    return (k.sqrt() * (q + q.sqrt() * (q + 2).sqrt()).log1p()).masked_fill(equal, 0).to(dtype)


def _back_directly(x: Tensor, y: Tensor, k: Tensor, grad: Tensor, chosen: Tensor) -> None:
    """Adds the share of the chosen rows to the leaves' `grad`."""
    for rows, columns in _tiles(chosen, y):
        some_x = x.detach()[:, rows].requires_grad_(x.requires_grad)
        some_y = y.detach()[:, columns].requires_grad_(y.requires_grad)
        with torch.enable_grad():
            _directly(some_x, some_y, k).backward(grad[:, rows, columns])
        if x.grad is not None and some_x.grad is not None:
            x.grad[:, rows] += some_x.grad
        if y.grad is not None and some_y.grad is not None:
            y.grad[:, columns] += some_y.grad


def _through_ball(x: _Space, y: _Space, k: Tensor) -> Tensor:
    k = k.to(x.time.dtype)
    radius = k.sqrt()
    p, q = (space.coordinates * (radius / (space.time + radius)) for space in (x, y))
    return ops.cdist(p, q, -1 / k)


@torch.enable_grad()
def _back_through_ball(x: Tensor, y: Tensor, k: Tensor, grad: Tensor) -> None:
    """Adds to the leaves' `grad`, with the part that leads off the hyperboloid.

    The ball does not see how far a time x₀ is from the one that belongs to its space coordinates.
    The row kernel's slope in that offset is `(y₀ - x₀ [if close]) / (√k sinh(distance/√k))`.
    """
    spaces = _Space.of(x, k), _Space.of(y, k)
    out = _through_ball(*spaces, k)
    with torch.no_grad():
        radius = k.sqrt().to(x.dtype)
        x_time, y_time = x[..., :1], y[..., :1].mT
        d_x_offset, d_y_offset = [], torch.zeros_like(y_time)
        blocks = (part.split(_block_rows(y), 1) for part in (out, grad, x_time))
        for distances, incoming, own_time in zip(*blocks, strict=True):
            sinh = (distances / radius).sinh_()
            by_x, by_y = y_time, own_time
            widest = _CLOSE / k * own_time.amax() * y_time.amax()
            if sinh.amin().square() < widest * (widest + 2):  # sinh² = q (q + 2)
                bound = (_CLOSE / k * own_time) * y_time
                close = (sinh.square() < bound * (bound + 2)).to(x.dtype)
                by_x, by_y = y_time - close * own_time, own_time - close * y_time
            slope = incoming / F.threshold(sinh, 0, math.inf, inplace=True)
            d_x_offset.append((slope * by_x).sum(2, keepdim=True) / radius)
            d_y_offset += (slope * by_y).sum(1, keepdim=True) / radius
    results = [out, *(space.offset for space in spaces)]
    gradients = [grad, torch.cat(d_x_offset, 1), d_y_offset.mT]
    wanted = [result.requires_grad for result in results]
    torch.autograd.backward(list(compress(results, wanted)), list(compress(gradients, wanted)))


def _fits_ball(points: _Space, k: Tensor, given: torch.dtype) -> bool:
    """Whether all points lie on the hyperboloid, up to rounding, and near enough to its origin."""
    on_surface = points.offset.abs() <= 4 * torch.finfo(given).eps * points.time
    # The bound is 5.8 radii in float32. In float64 it is 14 radii, which leaves ten digits.
    most_time = min(_TOLERANCE / torch.finfo(points.time.dtype).eps, 2**19) * k.sqrt()
    return bool((on_surface & (points.time <= most_time)).all())


def _rows_with_close_pairs(distances: Tensor, x: _Space, y: _Space, k: Tensor) -> Tensor:
    """The rows in which two different points are too close for the ball to tell their distance."""
    eps = torch.finfo(distances.dtype).eps
    sinh2 = x.norm2[..., 0] / k
    times = x.time[..., 0] * y.time.amax(1) / k
    close = (1 + 1.01 * _CLOSE * times).acosh()
    # Rounding the time x₀ moves the row kernel's distance of a close pair by eps sinh cosh of the
    # point's radius. Where x₀ y₀ is large, that kernel has a second condition for a pair to count
    # as close, which `_back_through_ball` leaves out: there no close pair is left to the ball.
    rounded = eps / _TOLERANCE * (sinh2 * (1 + sinh2)).sqrt()
    least = k.sqrt() * torch.where(times < 256, torch.minimum(rounded, close), close)
    nearest = distances.amin(2)
    if not nearest.all():  # equal points need no second look
        blocks = distances.split(_block_rows(y.time), 1)
        nearest = torch.cat([F.threshold(block, 0, math.inf).amin(2) for block in blocks], 1)
    return (nearest < least).any(0).nonzero()[:, 0]


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _block_rows(y: Tensor) -> int:
    return max(1, (_CPU_BLOCK if y.is_cpu else _GPU_BLOCK) // max(1, y.shape[0] * y.shape[1]))


def _tiles(rows: Tensor, y: Tensor) -> Iterable[tuple[Tensor, slice]]:
    """The pairs of these rows, in tiles that are about square if the sizes allow it."""
    if not len(rows):
        return ()
    most = _block_rows(y[:, :1])
    width = max(math.isqrt(most), most // len(rows))
    columns = [slice(first, first + width) for first in range(0, y.shape[1], width)]
    return product(rows.split(_block_rows(y[:, :width])), columns)


def _can_branch(x: Tensor) -> bool:
    """Whether the values may choose the route. On a GPU that waits for the device."""
    if _checks.is_traced() or _checks.is_transformed():
        return False
    if x.is_meta or is_fake(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())
