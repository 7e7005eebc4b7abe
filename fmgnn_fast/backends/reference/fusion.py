"""FMGNN's ops on several manifolds at once. Their formulas are in `formulas`."""

from torch import Tensor

from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.backends.reference.chunks import in_chunks
from fmgnn_fast.backends.reference.precision import like, wide, working_dtype


def fuse(x: Tensor, lam: Tensor, k: Tensor) -> Tensor:
    dtype = working_dtype(x)
    return like(x, formulas.fuse(x.to(dtype), lam.to(dtype), k.to(dtype)[:, None]))


def fuse_tangent(v: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    dtype = working_dtype(v)
    bias = None if bias is None else bias.to(dtype)
    return like(v, formulas.fuse_tangent(v.to(dtype), lam.to(dtype), k.to(dtype)[:, None], bias))


def coreset_readout(v: Tensor, coreset: Tensor, k: Tensor, attention: str) -> Tensor:
    landmarks = wide(coreset)

    def of_nodes(nodes: Tensor) -> Tensor:
        return like(v, formulas.coreset_readout(wide(nodes), landmarks, k[:, None], attention))

    return in_chunks(of_nodes, v, dim=0, slice_elements=len(k) * coreset.numel())
