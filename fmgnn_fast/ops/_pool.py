"""Whole graphs as distances to landmarks: the readout's kernels, on a slice of nodes at a time."""

import operator
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.backends import backend_for
from fmgnn_fast.backends.reference.precision import wide, working_dtype
from fmgnn_fast.ops._arguments import Curvatures, curvatures
from fmgnn_fast.ops._derivatives import differentiate, is_beyond_kernels
from fmgnn_fast.ops._precision import widened
from fmgnn_fast.ops._readout import check_attention
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import takes_shards

# The distances that a slice holds. A CPU's stay in its cache, and a GPU's hide the launches.
_CPU_SLICE, _GPU_SLICE = 2**17, 2**23


@takes_shards
def coreset_pool(
    v: Tensor,
    coreset: Tensor,
    k: Curvatures,
    batch: Tensor,
    size: int | None = None,
    *,
    reduce: str = "mean",
    attention: str = "centered",
) -> Tensor:
    """Describe each graph of a batch by the mean or the sum of its nodes' `coreset_readout`.

    It is `global_mean_pool(coreset_readout(v, ...), batch)`, but neither pass holds the `[N, K]`
    embeddings, and the sums are taken in float64. A compiled or traced program holds them while
    it sums, and still saves none for the backward pass.

    Args:
        v: `[N, M, d]`, each node's tangent vector in each manifold.
        coreset: `[K, d]`, the landmarks as tangent vectors.
        k: the M curvatures, 1 to 4 of them.
        batch: `[N]`, the number of each node's graph, in any order.
        size: the number of graphs, G. Without it, it is read from `batch`, which waits for a GPU.
        reduce: `"mean"` or `"sum"`. A graph with no node gets zeros from either.
        attention: as in `coreset_readout`.

    Returns:
        The graphs' embeddings, `[G, K]`.

    Examples:
        From the origin, a landmark lies at `2‖c‖` in every geometry.

        >>> v, coreset = torch.zeros(3, 2, 2), torch.tensor([[0.1, 0.0], [0.0, 0.4]])
        >>> batch = torch.tensor([0, 1, 1])
        >>> ops.coreset_pool(v, coreset, [-1.0, 1.0], batch, reduce="sum", attention="mean")
        tensor([[0.2000, 0.8000],
                [0.4000, 1.6000]])
    """
    _checks.check_floats(v=v, coreset=coreset)
    _checks.check_shape("v", v, v.dim() == 3, "[N, M, d]")
    _checks.check_shape("coreset", coreset, coreset.dim() == 2, "[K, d]")
    _checks.check_choice("reduce", reduce, ("mean", "sum"))
    check_attention(attention)
    batch, size = _checked_batch(batch, size, v)
    args = v, coreset, curvatures(k, v), batch, size, attention
    is_recorded = _checks.is_traced() or _checks.is_transformed()
    sums = _sums_at_once(*args) if is_recorded else _SlicedSums.apply(*args)
    # On a GPU, this also refuses a bad index, with no wait.
    counts = batch.new_zeros(size).index_add(0, batch, torch.ones_like(batch))
    return (sums / counts.clamp_min(1)[:, None] if reduce == "mean" else sums).to(v.dtype)


def _checked_batch(batch: Tensor, size: int | None, v: Tensor) -> tuple[Tensor, int]:
    _checks.check_dense("batch", batch)
    if batch.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"batch must have dtype int64 or int32, got {batch.dtype}")
    fits = batch.shape == v.shape[:1]
    _checks.check_shape("batch", batch, fits, "[{}], a graph for each node", v.shape[0])
    _checks.check_device("batch", batch.device, "v", v)
    if size is None:
        size = max(int(batch.max()) + 1, 0) if batch.numel() else 0
    elif not _checks.is_traced() and operator.index(size) < 0:
        raise ValueError(f"size must be at least 0, got {size}")
    if _checks.is_readable(batch):
        _checks.check_index_range("batch", batch, size)
    return batch.long(), size


def _slice_rows(coreset: Tensor) -> int:
    return max(1, (_CPU_SLICE if coreset.is_cpu else _GPU_SLICE) // max(1, coreset.shape[0]))


def _sums_at_once(
    v: Tensor, coreset: Tensor, k: Tensor, batch: Tensor, size: int, attention: str
) -> Tensor:
    rows = wide(RUN["coreset_readout"](widened(v), coreset, k, attention))
    # Unlike `index_add`, this does not save the rows for its backward pass.
    return rows.new_zeros(size, rows.shape[1]).scatter_add(0, batch[:, None].expand_as(rows), rows)


class _SlicedSums(torch.autograd.Function):
    """`_sums_at_once` in slices, each of which writes its own part of the gradient in `v`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        v, coreset, k, batch, size, attention = args
        ctx.save_for_backward(v, coreset, k, batch)
        ctx.options, ctx.backend = (size, attention), backend_for(v, "coreset_readout")
        sums, count = wide(v.new_zeros(size, coreset.shape[0])), _slice_rows(coreset)
        for nodes, graphs in zip(v.split(count), batch.split(count), strict=True):
            rows = wide(RUN["coreset_readout"](widened(nodes), coreset, k, attention))
            if rows.is_cpu:
                sums.scatter_add_(0, graphs[:, None].expand_as(rows), rows)
            else:  # this sorts the rows, so that the bits are the same in every run
                sums.index_put_((graphs,), rows, accumulate=True)
        return sums

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs, args = ctx.needs_input_grad, (*ctx.saved_tensors, *ctx.options)
        if is_beyond_kernels(grads[0]):
            found = iter(differentiate(_sums_at_once, grads[0], needs, args))
            return tuple(next(found) if need else None for need in needs)
        v, coreset, k, batch, _, attention = args
        # A node's share of a large graph's gradient would underflow in float16.
        of_graphs, count = grads[0].to(working_dtype(v)), _slice_rows(coreset)
        of_v = v.new_empty(v.shape) if needs[0] else None
        totals = {i: wide(torch.zeros_like(args[i])) for i in (1, 2) if needs[i]}
        for first in range(0, len(v), count):
            part = slice(first, first + count)
            of_rows = of_graphs.index_select(0, batch[part])
            given = widened(v[part]), coreset, k, attention
            found = iter(_readout_gradients(ctx.backend, of_rows, [*needs[:3], False], given))
            if of_v is not None:
                of_v[part] = next(found)
            for total in totals.values():
                total += next(found)
        shared = (totals[i].to(args[i].dtype) if needs[i] else None for i in (1, 2))
        return of_v, *shared, None, None, None


def _readout_gradients(backend: str, grad: Tensor, needs: list[bool], args: Any) -> Any:
    """The needed gradients of `coreset_readout`. A kernel finds them without a forward pass."""
    if backend == "reference":
        return differentiate(RUN["coreset_readout"], grad, needs, args)
    return torch.ops.fmgnn_fast.coreset_readout_backward(backend, grad, needs, *args)
