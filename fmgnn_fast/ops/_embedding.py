"""Losses and ranks for embeddings, in one space or in a product of several.

Points are `[N, d]` with one curvature `k`, or `[N, F, d]` with a curvature for each of F factors.
The distance in a product is the root of the sum of the factors' squared distances. A factor that is
narrower than d is padded with zeros, which its gradient keeps at zero. Kernels compute in float64.
"""

from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._shards import (
    check_replicated,
    is_sharded,
    placed,
    placed_like,
    selected_rows,
    whole,
)
from fmgnn_fast.ops._arguments import Curvature, Curvatures, curvature, curvatures, scalar
from fmgnn_fast.ops._derivatives import is_beyond_kernels
from fmgnn_fast.ops._distances import cdist
from fmgnn_fast.ops._precision import for_a_loss
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import takes_shards, takes_shards_as


def sampled_loss(
    x: Tensor,
    anchors: Tensor,
    positives: Tensor,
    negatives: Tensor,
    k: Curvature | Curvatures,
    *,
    loss: str = "softmax",
    scale: float | Tensor = 1.0,
    margin: float | Tensor = 0.0,
    squared: bool = False,
    sparse_grad: bool = False,
) -> Tensor:
    """How far each positive is from being closer to its anchor than the anchor's negatives are.

    With the score `s = scale * d` for the distance d from the anchor, each positive p gets

        softmax:  log(1 + Σ_n exp(s_p + margin - s_n))
        margin:   Σ_n max(0, s_p + margin - s_n)

    The first is the loss of Nickel and Kiela (2017). No `[B, K, d]` is held. A positive or negative
    that names the anchor itself is left out, so use that for padding.

    Args:
        x: points `[N, d]`, or `[N, F, d]` in a product of F spaces (see `product_cdist`).
        anchors: `[B]`, rows of `x`.
        positives: `[B]` or `[B, P]`, rows of `x`.
        negatives: `[B, K]`, rows of `x`.
        k: the curvature, or one for each factor.
        loss: `"softmax"` or `"margin"`.
        scale: one number. A tensor gets a gradient.
        margin: likewise.
        squared: score by `d²`.
        sparse_grad: give `x` a sparse gradient, of the rows that were named.

    Returns:
        The losses, in the shape of `positives`.

    Examples:
        >>> x = torch.tensor([[0.0], [1.0], [0.25]])  # at k = 0, distances are 2 and 0.5
        >>> anchors, positives = torch.tensor([0]), torch.tensor([1])
        >>> ops.sampled_loss(x, anchors, positives, torch.tensor([[2]]), 0.0, loss="margin")
        tensor([1.5000])
    """
    _check_product("x", x)
    indices = {"anchors": anchors, "positives": positives, "negatives": negatives}
    for name, index in indices.items():
        check_index(name, index, x)
    if sparse_grad and x.requires_grad and torch.is_grad_enabled() and not _checks.is_transformed():
        x, indices = _named_rows(x, indices)
    anchors, positives, negatives = indices.values()
    return _sampled_loss(x, anchors, positives, negatives, k, loss, scale, margin, squared)


@takes_shards_as("ops.sampled_loss")
def _sampled_loss(
    x: Tensor,
    anchors: Tensor,
    positives: Tensor,
    negatives: Tensor,
    k: Curvature | Curvatures,
    loss: str,
    scale: float | Tensor,
    margin: float | Tensor,
    squared: bool,
) -> Tensor:
    points, each_k = _as_product("x", x, k)
    _checks.check_shape("positives", positives, positives.dim() in (1, 2), "[B] or [B, P]")
    indices = [anchors, positives[:, None] if positives.dim() == 1 else positives, negatives]
    indices = [_checks.unwrapped(index).long() for index in indices]
    scalars = scalar("scale", scale, x), scalar("margin", margin, x)
    losses = RUN["sampled_loss"](for_a_loss(points), *indices, each_k, *scalars, loss, squared)
    return losses.view(positives.shape)


@takes_shards
def distortion(
    x: Tensor, y: Tensor, lengths: Tensor, k: Curvature | Curvatures, *, squared: bool = False
) -> Tensor:
    """For each point of `x`, the sum `Σ_j |d(x_i, y_j)/lengths[i, j] - 1|` (Gu et al., 2019).

    Args:
        x: points `[N, d]`, or `[N, F, d]` in a product of F spaces (see `product_cdist`).
        y: K points like those of `x`.
        lengths: `[N, K]`, the wanted distances. One of 0 or less, or infinite, is left out.
        k: the curvature, or one for each factor.
        squared: square each term.

    Returns:
        The sums, `[N]`.

    Examples:
        >>> x, y = torch.tensor([[0.0]]), torch.tensor([[1.0], [3.0]])  # 2 and 6 away at k = 0
        >>> ops.distortion(x, y, torch.tensor([[2.0, 4.0]]), 0.0)
        tensor([0.5000])
    """
    _checks.check_floats(x=x, y=y, lengths=lengths)
    points, each_k = _as_product("x", x, k)
    return RUN["distortion"](for_a_loss(points), _like_x(y, x), lengths, each_k, squared)


@takes_shards
def product_cdist(x: Tensor, y: Tensor, k: Curvature | Curvatures) -> Tensor:
    """All distances in a product of F spaces, `√(Σ_f dist(x_f, y_f, k_f)²)` (Gu et al., 2019).

    Pad a factor that is narrower than d with zeros, which its gradient keeps at zero.

    Args:
        x: points `[N, F, d]`, or `[N, d]` in one space.
        y: K points like those of `x`.
        k: a curvature for each factor.

    Returns:
        The distances, `[N, K]`.

    Examples:
        >>> y = torch.tensor([[[1.5], [2.0]]])  # 3 and 4 from the origin at k = 0
        >>> ops.product_cdist(torch.zeros(1, 2, 1), y, [0.0, 0.0])
        tensor([[5.]])
    """
    _checks.check_floats(x=x, y=y)
    (points, each_k), others = _as_product("x", x, k), _like_x(y, x)
    factors = zip(points.unbind(1), others.unbind(1), each_k, strict=True)
    distances = [cdist(*factor) for factor in factors]
    if len(distances) == 1:
        return distances[0]
    return torch.linalg.vector_norm(torch.stack(distances, -1), dim=-1)


@takes_shards
def ranks(
    x: Tensor,
    y: Tensor,
    pairs: Tensor,
    k: Curvature | Curvatures,
    *,
    exclude: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """For each pair `(i, j)`, 1 + how many rows of `y` are closer to `x[i]` than row j is.

    `[N, K]` is never held. Like that of `torch.round`, the gradient is zero.

    Args:
        x: points `[N, d]`, or `[N, F, d]` in a product of F spaces (see `product_cdist`).
        y: K points like those of `x`.
        pairs: `[2, P]`, rows of `x` and of `y`.
        k: the curvature, or one for each factor.
        exclude: `[2, E]`. Row m does not count for `x[i]` if this holds `(i, m)`.
        bias: `[K]`, added to the distances of each row of `y`, as in `knn`.

    Returns:
        The ranks, `[P]`. They are floats, of 32 bits or more, so that a pair with a NaN gets NaN.

    Examples:
        >>> x, y = torch.tensor([[0.0]]), torch.tensor([[0.3], [0.1], [0.2]])
        >>> ops.ranks(x, y, torch.tensor([[0, 0], [0, 1]]), -1.0)
        tensor([3., 1.])
    """
    _checks.check_floats(x=x, y=y)
    (points, each_k), others = _as_product("x", x, k), _like_x(y, x)
    check_bias(bias, x=x, y=y)
    queries, targets = checked_pairs("pairs", pairs, x, y)
    rows, excluded = checked_pairs("exclude", pairs[:, :0] if exclude is None else exclude, x, y)
    # The kernel shares its work among a row's pairs, if they are adjacent.
    queries, order = queries.sort(stable=True)
    wide = torch.promote_types(x.dtype, torch.float32)
    indices = queries, targets[order], *by_row(rows, excluded, x, y)
    found = RUN["ranks"](points.to(wide), others.to(wide), *indices, each_k, bias)
    return torch.empty_like(found).index_copy(0, order, found)


def check_bias(bias: Tensor | None, **points: Tensor) -> None:
    """It may be None, and else has a number for each row of the second of the two `points`."""
    if bias is not None:
        (first_name, first), (name, y) = points.items()
        _checks.check_floats(**{first_name: first, "bias": bias})
        expected = "[{}], one for each row of {}"
        _checks.check_shape("bias", bias, bias.shape == y.shape[:1], expected, y.shape[0], name)


def checked_pairs(name: str, pairs: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `x` and of `y` that `pairs [2, P]` names."""
    of_x, of_y = unchecked_pairs(name, pairs, x)
    return (
        _checks.in_range(f"{name}[0]", of_x, x.shape[0]),
        _checks.in_range(f"{name}[1]", of_y, y.shape[0]),
    )


def unchecked_pairs(name: str, pairs: Tensor, x: Tensor) -> Tensor:
    """Returns `pairs [2, P]` as int64, after checking all but its values."""
    _checks.check_index_pairs(name, pairs, "P")
    _checks.check_device(name, pairs.device, "x", x)
    return _checks.unwrapped(pairs).long()


def by_row(of_x: Tensor, of_y: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs as a CSR: the offsets of each row of `x`, and its rows of `y` in ascending order."""
    columns = y.shape[0]
    keys = (of_x * columns + of_y).sort().values
    offsets = torch.searchsorted(keys, torch.arange(x.shape[0] + 1, device=x.device) * columns)
    return offsets, keys % columns


class _SparseRows(torch.autograd.Function):
    """`x[rows]` for ascending `rows`, whose gradient is sparse and already coalesced.

    A DTensor cannot be sparse, so its gradient is a plain tensor, the same in every process.
    """

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(x, rows)
        return selected_rows(x, rows) if is_sharded(x) else x.index_select(0, rows)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *grads: Tensor) -> tuple[Tensor, None]:
        x, rows = ctx.saved_tensors  # type: ignore[attr-defined]
        if is_beyond_kernels(grads[0]):  # torch neither batches nor differentiates a sparse one
            return placed_like(grads[0].new_zeros(x.shape).index_add(0, rows, grads[0]), x), None
        return torch.sparse_coo_tensor(
            rows[None], grads[0], x.shape, is_coalesced=True, check_invariants=False
        ), None


def _named_rows(x: Any, indices: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """The rows of `x` that are named, with a sparse gradient, and the indices among them."""
    if is_sharded(x):
        check_replicated(indices, x.device_mesh)
    touched, places = _renumbered(indices, len(x))
    rows = _SparseRows.apply(x, touched)
    return placed(rows, x.device_mesh) if is_sharded(x) else rows, places


def _renumbered(given: dict[str, Tensor], rows: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The distinct rows that the indices name, ascending, and the indices as places among them."""
    indices = [_checks.unwrapped(whole(index)).long() for index in given.values()]
    for name, index in zip(given, indices, strict=True):
        _checks.check_index_range(name, index, rows)
    flat = torch.cat([index.flatten() for index in indices])
    if rows > 16 * len(flat):
        touched, places = flat.unique(return_inverse=True)
    else:  # a pass over the rows costs less than a sort
        is_named = flat.new_zeros(rows, dtype=torch.bool).index_fill_(0, flat, True)
        touched, places = is_named.nonzero()[:, 0], (is_named.cumsum(0) - 1).index_select(0, flat)
    parts = places.split([index.numel() for index in indices])
    return touched, {
        name: placed_like(part.view(index.shape), index)
        for part, (name, index) in zip(parts, given.items(), strict=True)
    }


def _check_product(name: str, x: Tensor) -> None:
    _checks.check_floats(**{name: x})
    _checks.check_shape(name, x, x.dim() in (2, 3), "[N, d], or [N, F, d] in a product")


def _as_product(name: str, x: Tensor, k: Curvature | Curvatures) -> tuple[Tensor, Tensor]:
    """Brings points and curvatures into the form of a product: `[N, F, d]` and `[F]`."""
    _check_product(name, x)
    if x.dim() == 2:
        return x[:, None], curvature(k, x)  # type: ignore[arg-type]
    each_k = curvatures(k, x, "factors")  # type: ignore[arg-type]
    holds = x.shape[1] == each_k.shape[0]
    _checks.check_shape(name, x, holds, "[N, {}, d], a factor for each k", each_k.shape[0])
    return x, each_k


def _like_x(y: Tensor, x: Tensor) -> Tensor:
    _checks.check_shape("y", y, y.shape[1:] == x.shape[1:], "[K, ...], with points like those of x")
    return y[:, None] if y.dim() == 2 else y


def check_index(name: str, index: Tensor, x: Tensor, x_name: str = "x") -> None:
    _checks.check_dense(name, index)
    _checks.check_device(name, index.device, x_name, x)
    if index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must have dtype int64 or int32, got {index.dtype}")
