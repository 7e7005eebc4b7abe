"""The scores of queries against a table of tangent vectors, and what is made of them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.backends.reference.chunks import in_chunks
from fmgnn_fast.backends.reference.indices import exclusion_counter, first_places, with_row_of_nan
from fmgnn_fast.backends.reference.precision import finite_or_nan, like, wide

# No point of a ball lies beyond √-k ‖v‖ = 20, so past this length all distances grow as 2‖v‖ does.
_FARTHEST = 40.0


def entity_sqdist(queries: Tensor, vectors: Tensor, k: Tensor) -> Tensor:
    return like(queries, _sqdist(wide(queries), wide(vectors), k[:, None]))


def entity_scores(queries: Tensor, table: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    return _by_rows(queries, table, k, bias, lambda rows, scores: like(queries, scores))


def entity_loss(
    queries: Tensor, table: Tensor, k: Tensor, bias: Tensor | None, targets: Tensor, _result: object
) -> Tensor:
    everyone = torch.arange(table.shape[0], device=table.device)
    return sampled_entity_loss(queries, table, k, bias, targets, everyone, None)


def sampled_entity_loss(
    queries: Tensor,
    table: Tensor,
    k: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    candidates: Tensor,
    _result: object,
) -> Tensor:
    points, biases = wide(queries), wide(table.new_zeros(table.shape[0]) if bias is None else bias)
    entities, named = with_row_of_nan(
        torch.cat([wide(table), biases[:, None]], 1), torch.cat([targets, candidates])
    )
    own, others = entities.index_select(0, named).split([targets.shape[0], candidates.shape[0]])
    matched = own[:, -1] - _sqdist(points, own[:, :-1], k[:, None])

    def losses(rows: Tensor, scores: Tensor) -> Tensor:
        leads = scores.masked_fill(targets[rows, None] == candidates, -math.inf)
        leads = leads - matched[rows, None]
        # This is log(1 + Σ exp(lead)), in a form that keeps the digits of a small loss.
        peak = torch.nn.functional.pad(leads.detach(), (1, 0)).amax(1).nan_to_num()
        rest = (leads - peak[:, None]).exp().sum(1) + (-peak).expm1()
        return like(queries, peak + rest.log1p() + 0 * matched[rows].clamp(-1, 1))

    return _by_rows(points, others[:, :-1], k, others[:, -1], losses)


def entity_ranks(
    queries: Tensor,
    table: Tensor,
    k: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    offsets: Tensor,
    excluded: Tensor,
) -> Tensor:
    times_listed = exclusion_counter(offsets, excluded, table.shape[0])
    everyone = torch.arange(table.shape[0], device=table.device)

    def ranks(rows: Tensor, scores: Tensor) -> Tensor:
        is_target = targets[rows, None] == everyone
        own = scores.where(is_target, 0).sum(1).where(is_target.any(1), math.nan)[:, None]
        shares = (wide(scores > own) + wide(scores >= own)) / 2
        counts = (1 - times_listed(rows)).masked_fill(is_target, 0)
        # The last term passes on a NaN, and gives the count its gradient of zero.
        return like(queries, 1 + (counts * shares).sum(1) + 0 * own[:, 0].clamp(-1, 1))

    return _by_rows(queries, table, k, bias, ranks)


def top_entities(
    queries: Tensor,
    table: Tensor,
    k: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    excluded: Tensor | None,
    count: int,
) -> Tensor:
    first = first_places(offsets, excluded, table.shape[0], count)
    return _by_rows(queries, table, k, bias, lambda rows, scores: first(rows, -scores))


def _by_rows(
    queries: Tensor,
    table: Tensor,
    k: Tensor,
    bias: Tensor | None,
    reduce: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Calls `reduce(rows, their scores)` on a chunk of the queries at a time."""
    points, vectors = wide(queries), wide(table)
    biases = 0 if bias is None else wide(bias)

    def of_rows(rows: Tensor) -> Tensor:
        return reduce(rows, biases - _sqdist(points[rows, None], vectors, k[rows, None, None]))

    rows = torch.arange(queries.shape[0], device=queries.device)
    return in_chunks(of_rows, rows, dim=0, slice_elements=table.numel())


def _sqdist(q: Tensor, v: Tensor, k: Tensor) -> Tensor:
    """`formulas.sqdist(q, exp(v), k)`, with each of its fractions extended by `cos_k(‖v‖)²`.

    That spares it the point `exp(v)`, which far out in a ball would round onto the boundary.
    """
    k = finite_or_nan(k)
    excess_square = (-k * formulas.square(v) / _FARTHEST**2).clamp_min(1)
    is_far, shrink = excess_square > 1, excess_square.rsqrt()
    z = k * formulas.square(v) * shrink.square()
    cos = 1 - z / 2 * formulas.sin_ratio(z / 4).square()
    ratio = formulas.sin_ratio(z) * shrink

    difference_square = formulas.square(cos * q - ratio * v)
    q_denom = formulas.conformal_denom(q, k)
    on_sphere = cos * (cos + 2 * k * ratio * formulas.dot(q, v))
    on_sphere = on_sphere + (k * ratio).square() * formulas.square(q) * formulas.square(v)
    least = torch.finfo(q.dtype).eps ** 2
    below = torch.where(k > 0, on_sphere.clamp_min(least), q_denom - k * difference_square)
    w_square = difference_square / below
    square = 4 * w_square * formulas.artan_ratio(k * w_square, q_denom / below).square()

    beyond = 2 * (1 - shrink) * formulas.square(v).where(is_far, 1).sqrt()
    return torch.where(is_far, (square.where(is_far, 1).sqrt() + beyond).square(), square)[..., 0]
