"""The speed baseline: FMGNN as the fastest plain PyTorch that a good user would write.

Everything stays in the input's dtype, distances come from a matmul, sparse matrices are kept as
CSR in both directions, flat space skips the maps, and the first layer has one matmul for all
manifolds. Curvatures are Python floats, so `torch.compile` sees no branch; a tensor of them,
`[N, 1]`, is taken to be negative. It has the model's limits, but none of the kernels' care for
close points and for the ball's boundary.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

Curvature = float | Tensor


def _tiny(x: Tensor) -> float:
    return max(1e-15, torch.finfo(x.dtype).tiny)


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(_tiny(x))


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _sign(k: Curvature) -> int:
    return -1 if isinstance(k, Tensor) else (k > 0) - (k < 0)


def _tan(r: Tensor, k: Curvature) -> Tensor:
    root = (-k).sqrt() if isinstance(k, Tensor) else math.sqrt(abs(k))
    return (torch.tan if _sign(k) > 0 else torch.tanh)(root * r) / root


def _artan(r: Tensor, k: float) -> Tensor:
    root = math.sqrt(abs(k))
    return (torch.atan if k > 0 else torch.atanh)(root * r) / root


def _radius(x: Tensor, k: Curvature) -> float | Tensor:
    return (1 - (1e-5 if x.dtype == torch.float64 else 4e-3)) / (-k) ** 0.5


def _shorten(x: Tensor, length: Any) -> Tensor:
    return x * (length / _norm(x).clamp_min(length))


def _add(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    xx, yy, common = k * _dot(x, x), k * _dot(y, y), 1 - 2 * k * _dot(x, y)
    denominator = common + xx * yy
    return torch.addcmul((common - yy) / denominator * x, (1 + xx) / denominator, y)


def project(x: Tensor, k: Curvature) -> Tensor:
    return _shorten(x, _radius(x, k)) if _sign(k) < 0 else x


def expmap0(v: Tensor, k: Curvature) -> Tensor:
    if _sign(k) == 0:
        return v
    norm = _norm(v)
    length = _tan(norm, k)
    return v * ((length.clamp_max(_radius(v, k)) if _sign(k) < 0 else length) / norm)


def logmap0(x: Tensor, k: float) -> Tensor:
    if k == 0:
        return x
    norm = _norm(x)
    return x * (_artan(norm, k) / norm)


def mobius_add(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    return project(_add(x, y, k), k) if _sign(k) else x + y


def givens(x: Tensor, pairs: Tensor, reflect: bool = False) -> Tensor:
    """As complex numbers, where torch has them: the compiler and the half dtypes lack them."""
    x, pairs = x.unflatten(-1, (-1, 2)), pairs.unflatten(-1, (-1, 2))
    (a, b), (first, second) = pairs.unbind(-1), x.unbind(-1)
    inverse = (a * a + b * b).clamp_min(_tiny(x)).rsqrt()
    if x.itemsize > 2 and not torch.compiler.is_compiling():
        z, turn = torch.view_as_complex(x), torch.view_as_complex(pairs) * inverse
        return torch.view_as_real(turn * (z.conj() if reflect else z)).flatten(-2)
    a, b, second = a * inverse, b * inverse, -second if reflect else second
    return torch.stack([a * first - b * second, b * first + a * second], -1).flatten(-2)


def rotate_and_translate(
    v: Tensor, pairs: Tensor, before: Tensor, after: Tensor, k: Curvature
) -> Tensor:
    moved = mobius_add(expmap0(v, k), expmap0(before, k), k)
    return mobius_add(givens(moved, pairs), expmap0(after, k), k)


def attend_and_translate(
    v: Tensor, rotation: Tensor, reflection: Tensor, context: Tensor, after: Tensor, k: Curvature
) -> Tensor:
    reflected = givens(v, reflection, reflect=True)
    lead = givens(v, rotation) - reflected
    head = torch.addcmul(reflected, (_dot(context, lead) / math.sqrt(v.shape[-1])).sigmoid(), lead)
    return mobius_add(expmap0(head, k), expmap0(after, k), k)


def _geodesic(squared: Tensor, xx: Tensor, yy: Tensor, k: float) -> Tensor:
    """The distance from `‖x - y‖²`, by `sin_k(d/2)² = ‖x - y‖² / ((1 + k‖x‖²)(1 + k‖y‖²))`."""
    root = math.sqrt(abs(k))
    sine = squared.clamp_min(_tiny(squared)).sqrt()
    sine = sine * (root * (1 + k * xx).rsqrt()) * (1 + k * yy).rsqrt()
    below_one = 1 - torch.finfo(sine.dtype).eps
    return (sine.clamp_max(below_one).asin() if k > 0 else sine.asinh()) * (2 / root)


def dist(x: Tensor, y: Tensor, k: float | None = None) -> Tensor:
    difference = x - y
    if not k:
        return _norm(difference).squeeze(-1) * (1 if k is None else 2)
    return _geodesic(_dot(difference, difference), _dot(x, x), _dot(y, y), k).squeeze(-1)


def cdist(x: Tensor, y: Tensor, k: float | None = None) -> Tensor:
    xx, yy = _dot(x, x), _dot(y, y).T
    squared = torch.addmm(yy, x, y.T, alpha=-2) + xx
    if not k:
        return squared.clamp_min(_tiny(x)).sqrt() * (1 if k is None else 2)
    return _geodesic(squared, xx, yy, k)


def pair_sqdist(x: Tensor, pairs: Tensor, k: float | None = None) -> Tensor:
    return dist(x.index_select(0, pairs[0]), x.index_select(0, pairs[1]), k).square()


def dist2plane(x: Tensor, p: Tensor, a: Tensor, k: float) -> Tensor:
    """The signed distances from points of a ball to hyperplanes, by one matmul."""
    root, units = math.sqrt(-k), a / _norm(a)
    offsets = 2 * _dot(p, units) / (1 + k * _dot(p, p))
    factors = 2 / (1 + k * _dot(x, x))
    sines = (root * factors) * (x @ (units - k * offsets * p).T) - (
        root * (factors - 1)
    ) * offsets.T
    return sines.asinh() / root


def midpoint(x: Tensor, weights: Tensor, k: float) -> Tensor:
    factors = 2 / (1 + k * _dot(x, x))
    mean = (weights @ (factors * x)) / (weights @ (factors - 1))
    return mean / (1 + (1 + k * _dot(mean, mean)).sqrt())


def _reach(k: float) -> float:
    return 2.0 if k < 0 else 1.0


def _limited_exp(v: Tensor, k: float, limit: float) -> Tensor:
    if k == 0:
        return v
    norm = _norm(v)
    return v * (_tan(norm.clamp_max(limit / math.sqrt(abs(k))), k) / norm)


def _lift(v: Tensor, k: float) -> Tensor:
    return _limited_exp(v, k, _reach(k))


def _cap(x: Tensor, k: float) -> Tensor:
    tan = math.tanh if k < 0 else math.tan
    return _shorten(x, tan(_reach(k) + 0.1) / math.sqrt(abs(k))) if k else x


def _move(x: Tensor, v: Tensor, k: float) -> Tensor:
    return _cap(_add(x, _limited_exp(v, k, 1.0 if k < 0 else 0.4), k), k) if k else x + v


def _each(
    function: Callable[[Tensor, float], Tensor], xs: Sequence[Tensor], ks: Sequence[float]
) -> list[Tensor]:
    return [function(x, k) for x, k in zip(xs, ks, strict=True)]


def _exchange(points: list[Tensor], lam: Tensor, ks: Sequence[float]) -> list[Tensor]:
    tangents = _each(logmap0, points, ks)
    for m, k in enumerate(ks):
        for n, tangent in enumerate(tangents):
            if n != m:
                points[m] = _move(points[m], lam[n, m] * tangent, k)
    return points


def fuse(x: Tensor, lam: Tensor, k: Sequence[float]) -> Tensor:
    return torch.stack(_exchange(_each(_cap, x.unbind(1), k), lam, k), 1)


def fuse_tangent(v: Tensor, lam: Tensor, k: Sequence[float], bias: Tensor | None = None) -> Tensor:
    points = _each(_lift, [v.squeeze(1)] * len(k) if v.shape[1] == 1 else v.unbind(1), k)
    if bias is not None:
        points = _each(lambda point, km: _move(point, bias, km), points, k)
    return torch.stack(_each(logmap0, _exchange(points, lam, k), k), 1)


def coreset_readout(
    v: Tensor, coreset: Tensor, k: Sequence[float], attention: str = "centered"
) -> Tensor:
    rows = _each(lambda t, km: cdist(_lift(t, km), _lift(coreset, km), km), v.unbind(1), k)
    table = torch.stack(rows, 1)
    if attention == "mean":
        return table.mean(1)
    if attention == "centered":
        table = table - table.mean(-1, keepdim=True)
    weights = (table @ table.mT / math.sqrt(len(coreset))).softmax(-1).mean(1)
    return (weights.unsqueeze(-1) * table).sum(1)


class Sparse(NamedTuple):
    """A constant matrix and its transpose, as plain tensors, which `torch.compile` can trace."""

    rows: list[Tensor]  # offsets, columns, values
    transposed: list[Tensor]
    order: Tensor  # from the values of the matrix to those of its transpose

    @staticmethod
    def of(matrix: Tensor) -> Sparse:
        matrix = matrix.to_sparse_coo().coalesce()
        (rows, columns), values = matrix.indices(), matrix.values()
        sorted_columns, order = columns.sort(stable=True)

        def offsets(index: Tensor, size: int) -> Tensor:
            starts = torch.arange(size + 1, device=index.device)
            return torch.searchsorted(index, starts, out_int32=True)

        return Sparse(
            [offsets(rows, matrix.shape[0]), columns.int(), values.clone()],
            [offsets(sorted_columns, matrix.shape[1]), rows[order].int(), values[order]],
            order.int(),
        )

    def dropout(self, share: float) -> Sparse:
        values = F.dropout(self.rows[2], share)
        reordered = values.index_select(0, self.order)
        return Sparse([*self.rows[:2], values], [*self.transposed[:2], reordered], self.order)


def adjacency(edge_index: Tensor, nodes: int, dtype: torch.dtype) -> Tensor:
    """Â as a COO matrix, with a row for each target."""
    edges, weights = gcn_norm(
        edge_index, None, nodes, dtype=torch.promote_types(dtype, torch.float)
    )
    matrix = torch.sparse_coo_tensor(edges.flip(0), weights, (nodes, nodes), check_invariants=True)
    return matrix.coalesce().to(dtype)


@torch.library.custom_op("fmgnn_baseline::spmm", mutates_args=())
def _spmm(x: Tensor, rows: Sequence[Tensor], transposed: Sequence[Tensor]) -> Tensor:
    offsets, columns, values = rows
    shape = len(offsets) - 1, len(x)
    matrix = torch.sparse_csr_tensor(offsets, columns, values, shape, check_invariants=False)
    # On the CPU the product with a reduction is the faster one, and the only one for halves.
    return torch.sparse.mm(matrix, x, "sum") if x.is_cpu else matrix @ x


def _spmm_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1], *inputs[2])


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    return _spmm(grad.contiguous(), saved[3:], saved[:3]), [None] * 3, [None] * 3


_spmm.register_fake(lambda x, rows, transposed: x.new_empty(rows[0].shape[0] - 1, x.shape[1]))
_spmm.register_autograd(_spmm_backward, setup_context=_spmm_save)


def aggregate(x: Tensor, graph: Sparse) -> Tensor:
    flat = x.flatten(1).contiguous()
    return _spmm(flat, graph.rows, graph.transposed).unflatten(1, x.shape[1:])


class FMGNNConv(torch.nn.Module):
    """A copy of a `fmgnn_fast.nn.FMGNNConv` with `output="stack"`, under the same keys."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.curvatures, self.hops, self.self_weight = conv.curvatures, conv.hops, conv.self_weight
        self.lin = torch.nn.ParameterDict({"weight": conv.lin.weight.detach().clone()})
        self.fusion = torch.nn.ParameterDict({"lam": conv.fusion.lam.detach().clone()})
        self.bias = torch.nn.Parameter(conv.bias.detach().clone())

    def forward(self, x: Tensor | Sparse, matrix: Sparse) -> Tensor:
        weight = self.lin["weight"]
        v = aggregate(weight.T, x) if isinstance(x, Sparse) else F.linear(x, weight)
        v = v.unsqueeze(1) if v.dim() == 2 else v
        out = start = fuse_tangent(v, self.fusion["lam"], self.curvatures, self.bias)
        for _ in range(self.hops):
            out = aggregate(out, matrix)
            if self.self_weight:
                out = torch.lerp(out, start, self.self_weight)
        return out


class FMGNN(torch.nn.Module):
    """A copy of a `fmgnn_fast.nn.FMGNN`; each loads the other's state dict."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.curvatures, self.dropout = model.curvatures, model.dropout
        self.attention = model.readout.attention
        self.convs = torch.nn.ModuleList(map(FMGNNConv, model.convs))
        self.readout: Any = torch.nn.Module()
        self.readout.register_buffer("coreset", model.readout.coreset.clone())
        head = {} if model.head is None else model.head.state_dict()
        self.head = torch.nn.ParameterDict({name: value.clone() for name, value in head.items()})

    def forward(self, x: Tensor | Sparse, matrix: Sparse) -> Tensor:
        share = self.dropout if self.training else 0
        if share:
            x = x.dropout(share) if isinstance(x, Sparse) else F.dropout(x, share)
        state = self.convs[0](x, matrix)
        for conv in list(self.convs)[1:]:
            state = state.relu()
            if share:
                state = state * F.dropout(torch.ones_like(state[:, :1]), share)
            state = conv(state, matrix)
        e = coreset_readout(state, self.readout.coreset, self.curvatures, self.attention)
        return F.linear(e, self.head["weight"], self.head["bias"]) if self.head else e


def inputs(x: Tensor, edge_index: Tensor) -> tuple[Tensor | Sparse, Sparse]:
    """The arguments of the baseline's model, from those of ours."""
    matrix = Sparse.of(adjacency(edge_index, x.shape[0], x.dtype))
    return x if x.layout == torch.strided else Sparse.of(x), matrix
