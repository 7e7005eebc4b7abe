"""The head for link prediction."""

import math

import torch
from torch import Tensor

from fmgnn_fast import ops


class FermiDiracDecoder(torch.nn.Module):
    """The logit `(r - ‖e_u - e_v‖²)/t` of a link's probability (Krioukov et al., 2010).

    Args:
        r: the squared distance at which a link has the probability ½.
        t: the temperature, above 0.

    Examples:
        >>> e = torch.tensor([[0.0, 0.0], [1.0, 1.0], [3.0, 0.0]])
        >>> nn.FermiDiracDecoder()(e, torch.tensor([[0, 0], [1, 2]])).sigmoid()
        tensor([0.5000, 0.0009])
    """

    def __init__(self, r: float = 2.0, t: float = 1.0) -> None:
        super().__init__()
        if not math.isfinite(r):
            raise ValueError(f"r must be finite, got {r}")
        if not 0 < t < math.inf:
            raise ValueError(f"t must be positive and finite, got {t}")
        self.r, self.t = float(r), float(t)

    def forward(self, e: Tensor, pairs: Tensor) -> Tensor:
        """Logits `[P]` from embeddings `[N, K]` and node indices `[2, P]`."""
        return (self.r - ops.pair_sqdist(e, pairs)) / self.t

    def extra_repr(self) -> str:
        return f"r={self.r}, t={self.t}"
