"""One FMGNN layer: transform, fuse, aggregate."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing

from fmgnn_fast import _checks, ops
from fmgnn_fast.graph import Graph
from fmgnn_fast.nn._fusion import ManifoldFusion
from fmgnn_fast.nn._normalize import Normalizer
from fmgnn_fast.nn._settings import DEFAULT_CURVATURES, as_count, as_fraction
from fmgnn_fast.nn._sparse import SparseProduct, with_values
from fmgnn_fast.ops._linear import linear

_OUTPUTS = ("stack", "concat", "mean")


class FMGNNConv(MessagePassing):
    """`Â fuse_tangent(W x, λ, k, b)`: tangent vectors at the origin in and out, no activation.

    Args:
        in_channels: the width of the input, or -1 to take it from the first one.
        out_channels: the width d of the output in each manifold.
        curvatures: one for each of the M manifolds, 1 to 4 of them.
        output: `"stack"` gives `[N, M, d]`, `"concat"` `[N, M·d]` and `"mean"` `[N, d]`.
        hops: how often `a ← (1 - self_weight) Â a + self_weight a₀` is repeated.
        self_weight: the share of its own fused state a₀ that a node keeps at each hop.
        cached: keep the first graph, and do not look at the edges again.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        curvatures: Sequence[float] = DEFAULT_CURVATURES,
        output: str = "stack",
        hops: int = 1,
        self_weight: float = 0.0,
        cached: bool = False,
    ) -> None:
        super().__init__(aggr="sum", node_dim=0)
        if output not in _OUTPUTS:
            raise ValueError(f"output must be one of {', '.join(_OUTPUTS)}, got {output!r}")
        self.in_channels = -1 if in_channels == -1 else as_count("in_channels", in_channels)
        self.out_channels = as_count("out_channels", out_channels)
        self.output = output
        self.hops = as_count("hops", hops, least=0)
        self.self_weight = as_fraction("self_weight", self_weight)
        self.cached = cached
        self.lin = Linear(
            self.in_channels, self.out_channels, bias=False, weight_initializer="glorot"
        )
        self.bias = torch.nn.Parameter(torch.empty(self.out_channels))
        self.fusion = ManifoldFusion(curvatures)
        self.reset_parameters()

    @property
    def curvatures(self) -> tuple[float, ...]:
        return self.fusion.curvatures

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.lin.reset_parameters()
        torch.nn.init.zeros_(self.bias)
        self.fusion.reset_parameters()
        self._normalizer = Normalizer()
        self._sparse_product = SparseProduct()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | Graph,
        edge_weight: Tensor | None = None,
        *,
        relu_first: bool = False,
    ) -> Tensor:
        """`x` is `[N, in]` (dense or sparse CSR) or `[N, M, in]`. A `Graph` is used as it is.

        With `relu_first` the input is `relu(x)`, which then takes no memory of its own.
        """
        self._check_input(x)
        graph = self._normalizer(x, edge_index, edge_weight, self.cached)
        v = self._transform(x, relu_first)
        fused = ops.fuse_tangent(v, self.fusion.lam, self.curvatures, self.bias)
        # Â is linear, so the mean can be taken first, at a fraction of the traffic.
        out = start = fused.mean(1) if self.output == "mean" else fused
        for _ in range(self.hops):
            out = ops.aggregate(out, graph)
            if self.self_weight:
                out = torch.lerp(out, start, self.self_weight)
        return out.flatten(1) if self.output == "concat" else out

    def _transform(self, x: Tensor, relu: bool) -> Tensor:
        """`W x`, as `[N, 1, d]` if the manifolds share x."""
        if torch.nn.parameter.is_lazy(self.lin.weight):
            self.lin(torch.empty(0, x.shape[-1], dtype=x.dtype, device=x.device))
        if x.layout == torch.strided:
            return linear(x if x.dim() == 3 else x.unsqueeze(1), self.lin.weight, relu)
        if relu:
            x = with_values(x, x.values().relu())
        return self._sparse_product(x, self.lin.weight).unsqueeze(1)

    def _check_input(self, x: Tensor) -> None:
        check_features(x)
        count, width = len(self.curvatures), self.lin.in_channels
        if torch.nn.parameter.is_lazy(self.lin.weight):
            width = x.shape[-1]
        elif width < 0:
            width = self.lin.weight.shape[1]
        fits = x.shape[1:] in ((width,), (count, width), (1, width))
        _checks.check_shape(
            "x", x, fits, f"[N, in_channels] = [N, {width}] or [N, {count}, {width}]"
        )


def check_features(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor of node features, got {type(x).__name__}")
    if x.layout not in (torch.strided, torch.sparse_csr):
        raise TypeError(f"x must be dense or sparse CSR (see to_sparse_csr), got {x.layout}")
    if not x.is_floating_point():
        raise TypeError(f"x must have a floating dtype, got {x.dtype}")
    fits = x.dim() in (2, 3) if x.layout == torch.strided else x.dim() == x.sparse_dim()
    _checks.check_shape("x", x, fits, "[N, in_channels] or, if dense, [N, M, in_channels]")
