"""The ops on all pairs of points, or on chosen ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import formulas, lorentz_space, stereographic
from fmgnn_fast.backends.reference.chunks import in_chunks
from fmgnn_fast.backends.reference.indices import first_places, with_row_of_nan
from fmgnn_fast.backends.reference.precision import like, wide


def cdist(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    return _all_pairs(formulas.dist, x, y, k)


def lorentz_cdist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return _all_pairs(lorentz_space.dist, x, y, k)


def contrastive_loss(x: Tensor, y: Tensor, k: Tensor, scale: Tensor, _result: object) -> Tensor:
    def one_way(points: Tensor, others: Tensor) -> Tensor:
        def of_rows(rows: Tensor) -> Tensor:
            return lorentz_space.contrastive_loss(points, others, rows, k[0], scale[0])

        rows = torch.arange(x.shape[0], device=x.device)
        return in_chunks(of_rows, rows, dim=0, slice_elements=y.numel())

    points = wide(x), wide(y)  # once, so that both directions' gradients add before they round
    return like(x, torch.stack([one_way(*points), one_way(*points[::-1])], 1))


def pair_sqdist(x: Tensor, pairs: Tensor, k: Tensor | None) -> Tensor:
    return _of_pairs(formulas.sqdist, x, pairs, k).squeeze(1)


def pair_logmap(x: Tensor, pairs: Tensor, k: Tensor) -> Tensor:
    return _of_pairs(stereographic.logmap_factors, x, pairs, k).T.contiguous()


def nearest(
    x: Tensor,
    y: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    excluded: Tensor | None,
    k: Tensor | None,
    count: int,
    manifold: str,
) -> Tensor:
    distance = lorentz_space.dist if manifold == "lorentz" and k is not None else formulas.dist
    points, first = wide(y), first_places(offsets, excluded, y.shape[0], count)

    def of_rows(rows: Tensor) -> Tensor:
        scores = distance(wide(x[rows, None]), points, k).squeeze(-1)  # type: ignore[arg-type]
        return first(rows, scores if bias is None else scores + wide(bias))

    rows = torch.arange(x.shape[0], device=x.device)
    return in_chunks(of_rows, rows, dim=0, slice_elements=y.numel())


def _all_pairs(formula: Callable[..., Tensor], x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    columns = wide(y)[:, None]

    def of_rows(rows: Tensor) -> Tensor:
        return like(x, formula(wide(rows)[:, :, None], columns, k).squeeze(-1))

    return in_chunks(of_rows, x, dim=1, slice_elements=y.numel())


def _of_pairs(formula: Callable[..., Tensor], x: Tensor, pairs: Tensor, k: Tensor | None) -> Tensor:
    points, pairs = with_row_of_nan(x, pairs)

    def of_pairs(some: Tensor) -> Tensor:
        first, second = (points.index_select(0, ends) for ends in some.unbind(1))
        return like(x, formula(first, second, k))

    return in_chunks(of_pairs, pairs.T, dim=0, slice_elements=2 * x.shape[1])
