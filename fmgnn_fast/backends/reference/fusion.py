"""FMGNN's ops on several manifolds at once. Their formulas are in `formulas`."""

from typing import Any

from torch import Tensor

from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.backends.reference.chunks import in_chunks
from fmgnn_fast.backends.reference.graph import aggregate
from fmgnn_fast.backends.reference.precision import like, wide, working_dtype


def fuse(x: Tensor, lam: Tensor, k: Tensor) -> Tensor:
    dtype = working_dtype(x)
    return like(x, formulas.fuse(x.to(dtype), lam.to(dtype), k.to(dtype)[:, None]))


def fuse_tangent(v: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    dtype = working_dtype(v)
    bias = None if bias is None else bias.to(dtype)
    return like(v, formulas.fuse_tangent(v.to(dtype), lam.to(dtype), k.to(dtype)[:, None], bias))


def fuse_aggregate(v: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None, *graph: Any) -> Tensor:
    fused = fuse_tangent(v.to(working_dtype(v)), lam, k, bias)
    return like(v, aggregate(fused.flatten(1), *graph).unflatten(1, fused.shape[1:]))


def fuse_aggregate_mean(v: Tensor, *rest: Any) -> Tensor:
    """It computes in float64, since the manifolds' parts of the gradient in `lam` can cancel."""
    return like(v, fuse_aggregate(wide(v), *rest).mean(1))


def coreset_readout(v: Tensor, coreset: Tensor, k: Tensor, attention: str) -> Tensor:
    landmarks = wide(coreset)

    def of_nodes(nodes: Tensor) -> Tensor:
        return like(v, formulas.coreset_readout(wide(nodes), landmarks, k[:, None], attention))

    return in_chunks(of_nodes, v, dim=0, slice_elements=len(k) * coreset.numel())


def coreset_logits(
    v: Tensor, coreset: Tensor, k: Tensor, weight: Tensor, bias: Tensor, attention: str
) -> Tensor:
    embeddings = coreset_readout(wide(v), coreset, k, attention)
    return like(v, embeddings @ wide(weight).T + wide(bias))
