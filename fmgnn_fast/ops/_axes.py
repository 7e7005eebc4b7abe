"""From other libraries' conventions (`dim`, `keepdim`, promotion, broadcasting) to the ops'."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.ops._arguments import is_by_row


def to_vectors(function: Callable[..., Tensor], *inputs: Tensor, dim: int, **named: Any) -> Tensor:
    """Apply a function of vectors on the last axis to those on `dim`.

    It is given `named` too, of which a number for each vector has the size 1 on `dim`.
    """
    if dim == -1:
        return function(*_promoted(inputs), **named)
    return _with_vectors_last(function, inputs, dim, named).movedim(-1, dim)


def to_numbers(
    function: Callable[..., Tensor], *inputs: Tensor, dim: int, keepdim: bool, **named: Any
) -> Tensor:
    """As `to_vectors`, for a function that gives a number for each vector."""
    if dim == -1:
        out = function(*_promoted(inputs), **named)
    else:
        out = _with_vectors_last(function, inputs, dim, named)
    return out.unsqueeze(dim) if keepdim else out


def distances(
    of_rows: Callable[[Tensor, Tensor], Tensor],
    of_all_pairs: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
) -> Tensor:
    """The distances of points that broadcast.

    If that pairs many x with many y, `of_all_pairs` gets them as `[B, N, d]` and `[B, K, d]`.
    """
    if x.shape == y.shape:
        return of_rows(x, y)
    x, y = same_rank((x, y))
    last = x.dim() - 1
    # The axes along which only x varies, only y varies, and both do.
    own_x = [axis for axis in range(last) if y.shape[axis] == 1 and x.shape[axis] != 1]
    own_y = [axis for axis in range(last) if x.shape[axis] == 1 and y.shape[axis] != 1]
    shared = [axis for axis in range(last) if x.shape[axis] == y.shape[axis]]
    order = shared + own_x + own_y
    if not (own_x and own_y and len(order) == last):
        return of_rows(x, y)
    sizes = [(y if axis in own_y else x).shape[axis] for axis in order]
    batches = math.prod(sizes[: len(shared)])

    def stacked(points: Tensor, own: list[int]) -> Tensor:
        count = math.prod([points.shape[axis] for axis in own])
        return points.permute(*order, last).reshape(batches, count, points.shape[-1])

    out = of_all_pairs(stacked(x, own_x), stacked(y, own_y))
    return out.view(sizes).permute([order.index(axis) for axis in range(last)])


def _with_vectors_last(
    function: Callable[..., Tensor], inputs: tuple[Tensor, ...], dim: int, named: dict[str, Any]
) -> Tensor:
    numbers = {name: value for name, value in named.items() if is_by_row(value)}
    moved = [x.movedim(dim, -1) for x in same_rank((*_promoted(inputs), *numbers.values()))]
    numbers = dict(zip(numbers, moved[len(inputs) :], strict=True))
    return function(*moved[: len(inputs)], **{**named, **numbers})


def _promoted(inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    dtype = inputs[0].dtype
    for x in inputs:
        if x.dtype != dtype:
            dtype = functools.reduce(torch.promote_types, [x.dtype for x in inputs])
            return tuple([x.to(dtype) for x in inputs])
    return inputs


def same_rank(inputs: tuple[Tensor, ...]) -> list[Tensor]:
    rank = max([x.dim() for x in inputs])
    return [x[(None,) * (rank - x.dim())] for x in inputs]
