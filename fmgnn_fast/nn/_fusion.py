"""The trained exchange between manifolds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.limits import DEFAULT_CURVATURES, as_curvatures
from fmgnn_fast.nn._curvature import Curved

_INITIAL_LAM = 0.1


class ManifoldFusion(Curved):
    """FMGNN's exchange between manifolds (Deng et al., 2023): `ops.fuse` with a trained `lam`.

    The parameter `lam [M, M]` starts from 0.1.

    Args:
        curvatures: one for each of the M manifolds, 1 to 4 of them.
        learn_curvature: train them, as the parameter `k`.

    Examples:
        >>> nn.ManifoldFusion([0.0, 0.0])(torch.tensor([[[1.0], [2.0]]])).detach()
        tensor([[[1.2000],
                 [2.1000]]])
    """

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
        """The fused points or tangent vectors, `[N, M, d]`.

        Args:
            x: points `[N, M, d]`.
            tangent: take and give tangent vectors, as `ops.fuse_tangent` does.
            bias: `[d]`, only with `tangent`.
        """
        if tangent:
            return ops.fuse_tangent(x, self.lam, self.k, bias)
        if bias is not None:
            raise ValueError("a bias needs tangent=True")
        return ops.fuse(x, self.lam, self.k)

    def extra_repr(self) -> str:
        return f"curvatures={self.curvatures}"
