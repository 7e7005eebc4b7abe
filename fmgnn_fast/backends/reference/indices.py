"""Reads indices and CSRs with no wait for the device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmgnn_fast.backends.reference.precision import wide


def with_row_of_nan(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with a last row of NaN, and `index` with that row in place of any outside `x`.

    Indices on a GPU come unchecked, and a bad one would end the device's context.
    """
    padded = torch.nn.functional.pad(wide(x), (0, 0) * (x.dim() - 1) + (0, 1), value=math.nan)
    return padded, index.where((index >= 0) & (index < x.shape[0]), x.shape[0])


def exclusion_counter(
    offsets: Tensor, excluded: Tensor, columns: int
) -> Callable[[Tensor], Tensor]:
    """Returns a function that counts, for rows `[R]`, how often the CSR lists each column.

    Adjacent repeats count once.
    """
    places = torch.arange(excluded.shape[0], device=excluded.device)
    entries = (torch.searchsorted(offsets, places, right=True) - 1) * columns + excluded
    exclusions = entries.where(entries.diff(prepend=entries[:1] - 1) != 0, -1).sort().values

    def times_listed(rows: Tensor) -> Tensor:
        keys = rows[:, None] * columns + torch.arange(columns, device=rows.device)
        return torch.searchsorted(exclusions, keys + 1) - torch.searchsorted(exclusions, keys)

    return times_listed


def first_places(
    offsets: Tensor | None, excluded: Tensor | None, columns: int, count: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a function that finds, for rows `[R]`, the `count` columns of lowest value.

    It passes over those that the CSR lists.
    """
    times_listed = None
    if offsets is not None and excluded is not None:
        times_listed = exclusion_counter(offsets, excluded, columns)

    def first(rows: Tensor, values: Tensor) -> Tensor:
        order = values.argsort(dim=1, stable=True)
        if times_listed is not None:
            is_excluded, places = (times_listed(rows) > 0).gather(1, order).sort(stable=True)
            order = order.gather(1, places).masked_fill(is_excluded, -1)
        return torch.nn.functional.pad(order, (0, count - columns), value=-1).contiguous()

    return first
