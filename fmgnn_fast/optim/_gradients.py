"""From a parameter's `.grad` to the rows that a step takes, without a wait for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor


class GradientRows(NamedTuple):
    """A gradient's rows: all of them, or those that `indices` names.

    A row that is named twice has its sum both times.
    """

    values: Tensor
    indices: Tensor | None = None
    may_repeat: bool = False


def unscaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient in `dtype`. `.grad` is unscaled too, as `GradScaler.step` always leaves it."""
    wide = gradient.to(dtype)
    _entries(wide).div_(scale.to(gradient.device, non_blocking=gradient.is_cuda))
    if wide is not gradient:
        _entries(gradient).copy_(_entries(wide))
    return wide


def _entries(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def sparse_rows(gradient: Tensor, has_rows: bool) -> GradientRows:
    """Sums a sparse gradient by row.

    Without `has_rows` the whole parameter is one point, and so its gradient is made dense.
    """
    if not gradient.is_cuda:  # a GPU would make the host wait for the number of distinct entries
        gradient = gradient.coalesce()
    indices, values = gradient._indices(), gradient._values()
    if gradient.sparse_dim() == 0:
        return GradientRows(values.sum(0))
    if not has_rows:
        return GradientRows(_summed(values, tuple(indices), gradient.shape))
    if gradient.sparse_dim() == 1 and gradient.is_coalesced():
        return GradientRows(values, indices[0])
    if not len(values):
        return GradientRows(values.new_empty(0, *gradient.shape[1:]), indices[0])
    # Each run of equal rows sums into a slot. The slots that are left over repeat the last one.
    rows, order = indices[0].sort(stable=True)
    runs = rows.diff(prepend=rows[:1]).ne(0).cumsum(0)
    slots = min(len(rows), len(gradient)) if gradient.is_cuda else int(runs[-1]) + 1
    sums = _summed(values[order], (runs, *indices[1:, order]), (slots, *gradient.shape[1:]))
    filled = torch.arange(slots, device=rows.device).minimum(runs[-1])
    return GradientRows(sums[filled], rows[torch.searchsorted(runs, filled)], gradient.is_cuda)


def _summed(values: Tensor, places: tuple[Tensor, ...], shape: tuple[int, ...]) -> Tensor:
    """Sums the values at their places.

    On CUDA this sorts, so unlike `index_add` it repeats its bits.
    """
    return values.new_zeros(shape).index_put_(places, values, accumulate=True)
