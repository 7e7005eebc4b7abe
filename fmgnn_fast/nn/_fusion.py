"""The trained exchange between manifolds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.nn._settings import (
    DEFAULT_CURVATURES,
    as_curvatures,
    held_curvature,
    reset_curvature,
)

_INITIAL_LAM = 0.1


class ManifoldFusion(torch.nn.Module):
    """`ops.fuse` on points `[N, M, d]`, with a trained `lam[n, m]` from manifold n to m."""

    def __init__(
        self,
        curvatures: Sequence[float] | Tensor = DEFAULT_CURVATURES,
        *,
        learn_curvature: bool = False,
    ) -> None:
        super().__init__()
        self.curvatures = as_curvatures(curvatures)
        self.k = held_curvature(curvatures, self.curvatures, learn_curvature)
        count = len(self.curvatures)
        self.lam = torch.nn.Parameter(torch.empty(count, count))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.lam, _INITIAL_LAM)
        reset_curvature(self.k, self.curvatures)

    def forward(self, x: Tensor) -> Tensor:
        return ops.fuse(x, self.lam, self.k)

    def extra_repr(self) -> str:
        return f"curvatures={self.curvatures}"
