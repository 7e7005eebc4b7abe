"""The trained exchange between manifolds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.nn._curvature import Curved
from fmgnn_fast.nn._settings import DEFAULT_CURVATURES, as_curvatures

_INITIAL_LAM = 0.1


class ManifoldFusion(Curved):
    """`ops.fuse` on points `[N, M, d]`, with a trained `lam[n, m]` from manifold n to m."""

    def __init__(
        self,
        curvatures: Sequence[float] | Tensor = DEFAULT_CURVATURES,
        *,
        learn_curvature: bool = False,
    ) -> None:
        super().__init__()
        self.curvatures = as_curvatures(curvatures)
        self._hold_curvature(curvatures, self.curvatures, learn_curvature)
        count = len(self.curvatures)
        self.lam = torch.nn.Parameter(torch.empty(count, count))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.lam, _INITIAL_LAM)
        self._reset_curvature(self.curvatures)

    def forward(self, x: Tensor, *, tangent: bool = False, bias: Tensor | None = None) -> Tensor:
        """With `tangent` it is `ops.fuse_tangent`, on tangent vectors and with a `bias`."""
        if tangent:
            return ops.fuse_tangent(x, self.lam, self.k, bias)
        if bias is not None:
            raise ValueError("a bias needs tangent=True")
        return ops.fuse(x, self.lam, self.k)

    def extra_repr(self) -> str:
        return f"curvatures={self.curvatures}"
