"""The formulas on the arguments of the ops' schemas: precision, layout and memory."""

import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fmgnn_fast._checks import is_transformed
from fmgnn_fast.backends.reference import embedding, formulas, lorentz_space, planes, stereographic
from fmgnn_fast.backends.reference.dropout import factors
from fmgnn_fast.op_table import TABLE
from fmgnn_fast.op_table.declaration import Op

# The most elements of a [N, K, d], [P, d] or [E, F] intermediate that exist at once.
CHUNK_ELEMENTS = 2**21
GIVE_NUMBERS = tuple(n for n, op in TABLE.items() if op.api == "geoopt" and op.result == "rows")


def function_of(op: Op) -> Callable[..., Tensor]:
    """The reference of an op: the function of its name in this file, or else its row formula."""
    return globals().get(op.name) or _ROW_OPS[op.name]


def _row_op(op: Op) -> Callable[..., Tensor]:
    """A row op on one manifold, computed in float64.

    Its formula takes the vectors, `k`, the scalars that follow `k`, and the flags that it names.
    """
    module, _, function = str(op.formula).partition(".")
    formula = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    flags = [name for name in op.options if name in inspect.signature(formula).parameters]

    def run(*args: Any) -> Tensor:
        given = dict(zip(op.arguments, args, strict=True))
        scalars: Any = [None] if given["k"] is None else _finite_or_nan(given["k"]).split(1)
        vectors = [_wide(given[name]) for name in op.vectors]
        out = formula(*vectors, *scalars, **{name: given[name] for name in flags})
        if op.projected and given.get("project", True):
            out = formulas.project(out, scalars[0], args[0].dtype)
        return _like(args[0], out.squeeze(-1) if op.result == "rows" else out)

    return run


_ROW_OPS = {n: _row_op(op) for n, op in TABLE.items() if op.formula and not op.has_manifolds}


def expmap0(v: Tensor, k: Tensor) -> Tensor:
    return _ROW_OPS["expmap0"](v, k)


def logmap0(x: Tensor, k: Tensor) -> Tensor:
    return _ROW_OPS["logmap0"](x, k)


def project(x: Tensor, k: Tensor) -> Tensor:
    return _ROW_OPS["project"](x, k)


def mobius_add(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return _ROW_OPS["mobius_add"](x, y, k)


def dist(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    return _ROW_OPS["dist"](x, y, k)


def cdist(x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    return _all_pairs(formulas.dist, x, y, k)


def lorentz_space_cdist(x: Tensor, y: Tensor, k: Tensor) -> Tensor:
    return _all_pairs(lorentz_space.dist, x, y, k)


def lorentz_space_contrastive_loss(x: Tensor, y: Tensor, k: Tensor, _result: object) -> Tensor:
    def one_way(points: Tensor, others: Tensor) -> Tensor:
        def of_rows(rows: Tensor) -> Tensor:
            return lorentz_space.contrastive_loss(points, others, rows, k[0], k[1])

        rows = torch.arange(x.shape[0], device=x.device)
        return _in_chunks(of_rows, rows, dim=0, slice_elements=y.numel())

    points = _wide(x), _wide(y)  # once, so that both directions' gradients add before they round
    return _like(x, torch.stack([one_way(*points), one_way(*points[::-1])], 1))


def pair_sqdist(x: Tensor, pairs: Tensor, k: Tensor | None) -> Tensor:
    return _of_pairs(formulas.sqdist, x, pairs, k).squeeze(1)


def pair_logmap(x: Tensor, pairs: Tensor, k: Tensor) -> Tensor:
    return _of_pairs(stereographic.logmap_factors, x, pairs, k).T.contiguous()


def _of_pairs(formula: Callable[..., Tensor], x: Tensor, pairs: Tensor, k: Tensor | None) -> Tensor:
    points, pairs = _with_row_of_nan(x, pairs)

    def of_pairs(some: Tensor) -> Tensor:
        first, second = (points.index_select(0, ends) for ends in some.unbind(1))
        return _like(x, formula(first, second, k))

    return _in_chunks(of_pairs, pairs.T, dim=0, slice_elements=2 * x.shape[1])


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
        messages = _wide(weights)[:, None] * _wide(columns).index_select(0, sources)
        zeros = messages.new_zeros(len(offsets) - 1, columns.shape[1])
        return _like(x, zeros.index_add(0, targets, messages))

    return _in_chunks(of_columns, x, dim=1, slice_elements=len(neighbors))


def diffuse(x: Tensor, weights: Tensor, offsets: Tensor, neighbors: Tensor, *rest: Any) -> Tensor:
    hops, self_weight = rest[-2:]
    state = start = x.to(weights.dtype)
    for _ in range(hops):
        state = aggregate(state, weights, offsets, neighbors)
        if self_weight:
            state = (1 - self_weight) * state + self_weight * start
    return _like(x, state)


def coreset_readout(v: Tensor, coreset: Tensor, k: Tensor, attention: str) -> Tensor:
    landmarks = _wide(coreset)

    def of_nodes(nodes: Tensor) -> Tensor:
        return _like(v, formulas.coreset_readout(_wide(nodes), landmarks, k[:, None], attention))

    return _in_chunks(of_nodes, v, dim=0, slice_elements=len(k) * coreset.numel())


def sampled_loss(
    x: Tensor,
    anchors: Tensor,
    positives: Tensor,
    negatives: Tensor,
    k: Tensor,
    loss: str,
    squared: bool,
) -> Tensor:
    points, candidates = _with_row_of_nan(x, torch.cat([anchors[:, None], positives, negatives], 1))
    count = positives.shape[1]

    def of_anchors(some: Tensor) -> Tensor:
        return _like(x, embedding.sampled_loss(points, some, count, k, loss, squared))

    each = candidates.shape[1] * max(points[0].numel(), count)
    return _in_chunks(of_anchors, candidates, dim=0, slice_elements=each)


def distortion(x: Tensor, y: Tensor, lengths: Tensor, k: Tensor, squared: bool) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        some = _wide(x[rows]), _wide(y), _wide(lengths[rows])
        return _like(x, embedding.distortion(*some, k, squared))

    rows = torch.arange(x.shape[0], device=x.device)
    return _in_chunks(of_rows, rows, dim=0, slice_elements=y.numel())


def ranks(
    x: Tensor,
    y: Tensor,
    queries: Tensor,
    targets: Tensor,
    offsets: Tensor,
    excluded: Tensor,
    k: Tensor,
) -> Tensor:
    times_listed = _exclusion_counter(offsets, excluded, len(y))

    def of_pairs(pairs: Tensor) -> Tensor:
        weights = _wide(1 - times_listed(pairs[:, 0]))
        return _like(x, embedding.ranks(_wide(x[pairs[:, 0]]), _wide(y), pairs[:, 1], weights, k))

    return _in_chunks(of_pairs, torch.stack([queries, targets], 1), dim=0, slice_elements=y.numel())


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
    points, times_listed = _wide(y), None
    if offsets is not None and excluded is not None:
        times_listed = _exclusion_counter(offsets, excluded, y.shape[0])

    def of_rows(rows: Tensor) -> Tensor:
        scores = distance(_wide(x[rows, None]), points, k).squeeze(-1)  # type: ignore[arg-type]
        order = (scores if bias is None else scores + _wide(bias)).argsort(dim=1, stable=True)
        if times_listed is not None:
            is_excluded, places = (times_listed(rows) > 0).gather(1, order).sort(stable=True)
            order = order.gather(1, places).masked_fill(is_excluded, -1)
        return torch.nn.functional.pad(order, (0, count - y.shape[0]), value=-1).contiguous()

    rows = torch.arange(x.shape[0], device=x.device)
    return _in_chunks(of_rows, rows, dim=0, slice_elements=y.numel())


def _exclusion_counter(
    offsets: Tensor, excluded: Tensor, columns: int
) -> Callable[[Tensor], Tensor]:
    """From rows `[R]` to how often the CSR lists each column for them. Adjacent repeats are one."""
    places = torch.arange(excluded.shape[0], device=excluded.device)
    entries = (torch.searchsorted(offsets, places, right=True) - 1) * columns + excluded
    exclusions = entries.where(entries.diff(prepend=entries[:1] - 1) != 0, -1).sort().values

    def times_listed(rows: Tensor) -> Tensor:
        keys = rows[:, None] * columns + torch.arange(columns, device=rows.device)
        return torch.searchsorted(exclusions, keys + 1) - torch.searchsorted(exclusions, keys)

    return times_listed


def linear(x: Tensor, weight: Tensor, relu: bool) -> Tensor:
    return torch.nn.functional.linear(x.relu() if relu else x, weight)


def dropout(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    return _like(x, x * factors(seed, x.shape[0], x.shape[2], rate, _working_dtype(x)))


def dropout_linear(x: Tensor, weight: Tensor, seed: Tensor, rate: float, relu: bool) -> Tensor:
    return linear(dropout(x.relu() if relu else x, seed, rate), weight, False)


def plane_logits(
    x: Tensor, products: Tensor, sizes: Tensor, offsets: Tensor, k: Tensor, form: str
) -> Tensor:
    wide = _wide(x), _wide(products), _wide(sizes), _wide(offsets)
    return _like(x, planes.logits(*wide, _finite_or_nan(k), form))


def logits_to_point(v: Tensor, k: Tensor) -> Tensor:
    k = _finite_or_nan(k).clamp_max(0)
    return _like(v, formulas.project(planes.point(_wide(v), k), k, v.dtype))


def method(
    name: str,
    x: Tensor,
    y: Tensor | None,
    z: Tensor | None,
    params: Tensor,
    project: bool,
    to_tangent: bool,
) -> Tensor:
    return _ROW_OPS[name](x, y, z, params, project, to_tangent)


def _all_pairs(formula: Callable[..., Tensor], x: Tensor, y: Tensor, k: Tensor | None) -> Tensor:
    columns = _wide(y)[:, None]

    def of_rows(rows: Tensor) -> Tensor:
        return _like(x, formula(_wide(rows)[:, :, None], columns, k).squeeze(-1))

    return _in_chunks(of_rows, x, dim=1, slice_elements=y.numel())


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


def _with_row_of_nan(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with a last row of NaN, and `index` with that row in place of any outside `x`.

    Indices on a GPU come unchecked, and a bad one would end the device's context.
    """
    padded = torch.nn.functional.pad(_wide(x), (0, 0) * (x.dim() - 1) + (0, 1), value=math.nan)
    return padded, index.where((index >= 0) & (index < x.shape[0]), x.shape[0])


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
