"""The scores of a knowledge graph's entities, for queries that each have their own curvature."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.ops._arguments import (
    Curvature,
    as_rows,
    broadcast_leading,
    check_points,
    curvature,
    row_numbers,
)
from fmgnn_fast.ops._embedding import by_row, check_bias, check_index, checked_pairs
from fmgnn_fast.ops._knn import check_count, exclusions, marked_as_missing
from fmgnn_fast.ops._precision import for_a_gather, for_a_loss, widened
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._search import SEARCH
from fmgnn_fast.ops._sharding import takes_shards


class TopEntities(NamedTuple):
    """The result of `top_entities`: rows of the table and their scores, both `[Q, count]`."""

    indices: Tensor
    scores: Tensor


@takes_shards
def entity_sqdist(queries: Tensor, vectors: Tensor, k: Curvature) -> Tensor:
    """`dist(queries, exp_k(vectors), k)²`, by which `entity_scores` measures a pair.

    Unlike `expmap0`, it never forms the point `exp_k(v)`, and so does not shorten it: a vector of
    any length keeps its digits.

    Args:
        queries: points `[..., d]`.
        vectors: tangent vectors at the origin, `[..., d]`. Leading dimensions broadcast.
        k: the curvature, of any sign: a number, or `[..., 1]`.

    Returns:
        The squared distances, `[...]`.

    Examples:
        >>> ops.entity_sqdist(torch.zeros(1), torch.tensor([[1.0], [50.0]]), -1.0)
        tensor([4.0000e+00, 1.0000e+04])
    """
    _checks.check_floats(queries=queries, vectors=vectors)
    queries, vectors = broadcast_leading({"queries": queries, "vectors": vectors}, 1)
    if isinstance(k, Tensor) and k.dim():
        _checks.check_shape("k", k, k.shape[-1] == 1, "[..., 1] (a curvature for each row)")
        spread = k.expand(*k.shape[:-1], queries.shape[-1])
        queries, vectors, spread = broadcast_leading(
            {"queries": queries, "vectors": vectors, "k": spread}, 1
        )
        k = k.expand(*queries.shape[:-1], 1).reshape(-1, 1)
    points = as_rows(queries)
    return RUN["entity_sqdist"](points, as_rows(vectors), _each_k(k, points)).view(
        queries.shape[:-1]
    )


@takes_shards
def entity_scores(
    queries: Tensor, table: Tensor, k: Curvature, bias: Tensor | None = None
) -> Tensor:
    """The score of each entity for each query, as in RotH and AttH (Chami et al., 2020):

        scores[i, j] = bias[j] - dist(queries[i], exp_k(table[j]), k)²        with k = k[i]

    At k = 0 the distance is `2‖q - v‖`. Queries with equal k share work, in whatever order.

    Args:
        queries: points `[Q, d]`.
        table: the entities, as tangent vectors at the origin, `[N, d]`.
        k: the curvature, of any sign: a number, or `[Q, 1]`.
        bias: `[N]`.

    Returns:
        The scores, `[Q, N]`, higher for likelier.

    Examples:
        >>> queries, table = torch.zeros(1, 1), torch.tensor([[0.5], [1.0]])
        >>> ops.entity_scores(queries, table, -1.0, torch.tensor([0.25, 2.0]))
        tensor([[-0.7500, -2.0000]])
    """
    _check_scored(queries, table, bias)
    return RUN["entity_scores"](queries, table, _each_k(k, queries), bias)


@takes_shards
def entity_loss(
    queries: Tensor,
    table: Tensor,
    k: Curvature,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    candidates: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(entity_scores(queries, table, k, bias), targets)`, with no `[Q, N]` held.

    Args:
        queries: points `[Q, d]`.
        table: the entities, as tangent vectors at the origin, `[N, d]`.
        k: the curvature, of any sign: a number, or `[Q, 1]`.
        targets: `[Q]`, the right row of `table` for each query.
        bias: `[N]`.
        candidates: `[S]`, rows of `table` that all queries share. Each softmax is then over the
            query's target and the candidates that differ from it. Repeated ones count each time.
        reduction: `"mean"`, `"sum"` or `"none"`.

    Returns:
        The mean or the sum, or each query's loss, `[Q]`.

    Examples:
        >>> queries, table = torch.zeros(1, 1), torch.tensor([[0.0], [0.5], [3.0]])
        >>> ops.entity_loss(queries, table, -1.0, torch.tensor([0]))  # log(1 + 1/e + 1/e³⁶)
        tensor(0.3133)
    """
    _check_scored(queries, table, bias)
    _checks.check_choice("reduction", reduction, ("mean", "sum", "none"))
    given = for_a_loss(queries), table, _each_k(k, queries), bias, _targets(targets, queries)
    if candidates is None:
        losses = RUN["entity_loss"](*given, None)
    else:
        check_index("candidates", candidates, queries, "queries")
        _checks.check_shape("candidates", candidates, candidates.dim() == 1, "[S]")
        losses = RUN["sampled_entity_loss"](*given, _checks.unwrapped(candidates).long(), None)
    return losses if reduction == "none" else getattr(losses, reduction)()


@takes_shards
def entity_ranks(
    queries: Tensor,
    table: Tensor,
    k: Curvature,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    exclude: Tensor | None = None,
) -> Tensor:
    """The rank of each query's target by `entity_scores`, from 1, with no `[Q, N]` held.

    Entities that tie share the mean of their ranks. Close scores are compared in float64. Like that
    of `torch.round`, the gradient is zero.

    Args:
        queries: points `[Q, d]`.
        table: the entities, as tangent vectors at the origin, `[N, d]`.
        k: the curvature, of any sign: a number, or `[Q, 1]`.
        targets: `[Q]`, the right row of `table` for each query.
        bias: `[N]`.
        exclude: `[2, E]`. Entity j does not count for query i if this holds `(i, j)`. It may hold
            the targets too.

    Returns:
        The ranks, `[Q]`, in float32 or float64. A target whose score is NaN gets NaN.

    Examples:
        >>> queries, table = torch.zeros(2, 1), torch.tensor([[0.1], [0.2], [0.2]])
        >>> known = torch.tensor([[1], [0]])
        >>> ops.entity_ranks(queries, table, -1.0, torch.tensor([1, 1]), exclude=known)
        tensor([2.5000, 1.5000])
    """
    _check_scored(queries, table, bias)
    targets = _targets(targets, queries)
    if exclude is None:
        listed = targets.new_zeros(queries.shape[0] + 1), targets[:0]
    else:
        listed = by_row(*checked_pairs("exclude", exclude, queries, table), queries, table)
    return RUN["entity_ranks"](widened(queries), table, _each_k(k, queries), bias, targets, *listed)


@takes_shards
def top_entities(
    queries: Tensor,
    table: Tensor,
    k: Curvature,
    count: int,
    bias: Tensor | None = None,
    *,
    exclude: Tensor | None = None,
) -> TopEntities:
    """The entities with the highest `entity_scores`, best first, with no `[Q, N]` held.

    Ties go to the lower index, and a NaN comes last.

    Args:
        queries: points `[Q, d]`.
        table: the entities, as tangent vectors at the origin, `[N, d]`.
        k: the curvature, of any sign: a number, or `[Q, 1]`.
        count: how many to find, at most N.
        bias: `[N]`.
        exclude: `[2, E]`. Each `(i, j)` passes over entity j for query i, as in `knn`.

    Returns:
        The named tuple `(indices, scores)`, both `[Q, count]`. The scores are differentiable.
            Where too few entities remain, the rest have score -inf and index -1.

    Examples:
        >>> ops.top_entities(torch.zeros(1, 1), torch.tensor([[1.0], [2.0], [0.5]]), -1.0, 2)
        TopEntities(indices=tensor([[2, 0]]), scores=tensor([[-1., -4.]]))
    """
    _check_scored(queries, table, bias)
    count = check_count(count, table, "table")
    points, each_k = widened(queries), _each_k(k, queries)
    offsets, excluded, is_refused = exclusions(exclude, points, table)
    if count:
        best = SEARCH["top_entities"](points, table, each_k, bias, offsets, excluded, count)
    else:
        best = points.new_empty((points.shape[0], 0), dtype=torch.int64)

    def for_each(of_queries: Tensor) -> Tensor:
        return of_queries[:, None].expand(-1, count, *of_queries.shape[1:]).flatten(0, 1)

    vectors = for_a_gather(table)[best.flatten()].to(points.dtype)
    scores = -RUN["entity_sqdist"](for_each(points), vectors, for_each(each_k)).view(best.shape)
    if bias is not None:
        scores = scores + for_a_gather(bias)[best].to(scores.dtype)
    if exclude is not None:
        best, scores = marked_as_missing(best, scores, -math.inf, is_refused)
    return TopEntities(best, scores.to(queries.dtype))


def _check_scored(queries: Tensor, table: Tensor, bias: Tensor | None) -> None:
    _checks.check_floats(queries=queries, table=table)
    _checks.check_shape("queries", queries, queries.dim() == 2, "[Q, d]")
    check_points("queries", queries)
    is_as_wide = table.shape[1:] == queries.shape[1:]
    _checks.check_shape("table", table, is_as_wide, "[N, d], as wide as queries")
    check_bias(bias, queries=queries, table=table)


def _each_k(k: Curvature, queries: Tensor) -> Tensor:
    """Returns each query's curvature, as float64 `[Q]`."""
    rows = queries.shape[0]
    if not isinstance(k, Tensor) or k.dim() == 0 or k.shape == (1,):
        return curvature(k, queries).expand(rows)
    holds = k.shape[1:] == (1,) and k.shape[0] in (rows, 1)
    _checks.check_shape("k", k, holds, "[] or [Q, 1] (a curvature for each query)")
    return row_numbers("k", k, (rows,), queries).expand(rows)


def _targets(targets: Tensor, queries: Tensor) -> Tensor:
    check_index("targets", targets, queries, "queries")
    is_as_long = targets.shape == queries.shape[:1]
    _checks.check_shape("targets", targets, is_as_long, "[Q], one for each query")
    return _checks.unwrapped(targets).long()
