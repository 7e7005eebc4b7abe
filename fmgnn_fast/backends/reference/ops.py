"""The formulas on the arguments of the ops' schemas: precision, layout and memory."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fmgnn_fast._checks import is_transformed
from fmgnn_fast.backends.reference import formulas, lorentz, methods

# The most elements of a [N, K, d], [P, d] or [E, F] intermediate that exist at once.
CHUNK_ELEMENTS = 2**21


def expmap0(v: Tensor, k: Tensor) -> Tensor:
    return _like(v, formulas.project(formulas.exp(_wide(v), k), k, v.dtype))


def logmap0(x: Tensor, k: Tensor) -> Tensor:
    return _like(x, formulas.log(_wide(x), _finite_or_nan(k)))


def project(x: Tensor, k: Tensor) -> Tensor:
    return _like(x, formulas.project(_wide(x), _finite_or_nan(k), x.dtype))


def mobius_add(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return _like(x, formulas.project(formulas.mobius_add(_wide(x), _wide(y), k), k, x.dtype))


def dist(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    return _like(x, formulas.dist(_wide(x), _wide(y), k).squeeze(-1))


def cdist(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    columns = _wide(y)[:, None]

    def of_rows(rows: Tensor) -> Tensor:
        return _like(x, formulas.dist(_wide(rows)[:, :, None], columns, k).squeeze(-1))

    return _in_chunks(of_rows, x, dim=1, slice_elements=y.numel())


def pair_sqdist(x: Tensor, pairs: Tensor, k: Tensor | None) -> Tensor:
    # Indices on a GPU come unchecked, and a bad one would end the device's context. It reads a
    # row of NaN instead.
    count, width = x.shape
    points = torch.nn.functional.pad(_wide(x), (0, 0, 0, 1), value=math.nan)
    pairs = pairs.where((pairs >= 0) & (pairs < count), count)

    def of_pairs(some: Tensor) -> Tensor:
        first, second = (points.index_select(0, ends) for ends in some.unbind(1))
        return _like(x, formulas.sqdist(first, second, k).squeeze(-1))

    return _in_chunks(of_pairs, pairs.T, dim=0, slice_elements=2 * width)


def fuse(x: Tensor, lam: Tensor, k: Tensor) -> Tensor:
    dtype = _working_dtype(x)
    return _like(x, formulas.fuse(x.to(dtype), lam.to(dtype), k.to(dtype)[:, None]))


def fuse_tangent(v: Tensor, lam: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    dtype = _working_dtype(v)
    bias = None if bias is None else bias.to(dtype)
    return _like(v, formulas.fuse_tangent(v.to(dtype), lam.to(dtype), k.to(dtype)[:, None], bias))


def aggregate(
    x: Tensor, weights: Tensor, offsets: Tensor, neighbors: Tensor, *_outgoing: Tensor
) -> Tensor:
    edges = torch.arange(len(neighbors), device=x.device)
    sources, targets = neighbors.long(), torch.searchsorted(offsets, edges, right=True) - 1

    def of_columns(columns: Tensor) -> Tensor:
        messages = weights[:, None] * columns.to(weights.dtype).index_select(0, sources)
        zeros = messages.new_zeros(len(offsets) - 1, columns.shape[1])
        return _like(x, zeros.index_add(0, targets, messages))

    return _in_chunks(of_columns, x, dim=1, slice_elements=len(neighbors))


def coreset_readout(v: Tensor, coreset: Tensor, k: Tensor, attention: str) -> Tensor:
    landmarks = _wide(coreset)

    def of_nodes(nodes: Tensor) -> Tensor:
        return _like(v, formulas.coreset_readout(_wide(nodes), landmarks, k[:, None], attention))

    return _in_chunks(of_nodes, v, dim=0, slice_elements=len(k) * coreset.numel())


def linear(x: Tensor, weight: Tensor, relu: bool) -> Tensor:
    return torch.nn.functional.linear(x.relu() if relu else x, weight)


def method(
    name: str,
    x: Tensor,
    y: Tensor | None,
    z: Tensor | None,
    params: Tensor,
    project: bool,
    to_tangent: bool,
) -> Tensor:
    vectors = [_wide(v) for v in (x, y, z) if v is not None]
    k, *r = _finite_or_nan(params).split(1)
    if to_tangent:
        vectors[1] = lorentz.to_tangent(vectors[0], vectors[1], k)
    out = methods.FORMULAS[name](*vectors, k, *r)
    if project and name in methods.GIVE_POINTS:
        out = formulas.project(out, k, x.dtype)
    if project and name == "lorentz_expmap":
        out = lorentz.project(out, k)
    return _like(x, out.squeeze(-1) if name in methods.GIVE_NUMBERS else out)


def _in_chunks(
    function: Callable[[Tensor], Tensor], whole: Tensor, dim: int, slice_elements: int
) -> Tensor:
    """`function` along `dim`, a chunk at a time. Backward recomputes each chunk's intermediates."""
    size = max(1, CHUNK_ELEMENTS // max(1, slice_elements))
    if whole.shape[dim] <= size:
        return function(whole)
    chunks = whole.split(size, dim)
    if is_transformed() or not torch.is_grad_enabled():  # torch.func has no checkpoints
        return torch.cat([function(chunk) for chunk in chunks], dim)
    return torch.cat(
        [checkpoint(function, c, use_reentrant=False, preserve_rng_state=False) for c in chunks],
        dim,
    )


def _wide(x: Tensor) -> Tensor:
    """Without the model's limits `1 + k‖x‖²` cancels, so those ops take every digit there is."""
    return x.to(torch.float32 if x.is_mps else torch.float64)


def _finite_or_nan(k: Tensor) -> Tensor:
    """A `k` on a GPU comes unchecked, and two formulas would turn an infinite one into zeros."""
    return k.where(k.isfinite(), math.nan)


def _working_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _like(first: Tensor, result: Tensor) -> Tensor:
    return result.to(first.dtype).contiguous()
