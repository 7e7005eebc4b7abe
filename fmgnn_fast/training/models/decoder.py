"""From any model's embeddings to the logits of links."""

import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.nn import FermiDiracDecoder
from fmgnn_fast.training.settings import Settings


class LinkDecoder(FermiDiracDecoder):
    """Fermi-Dirac on plain distances or, with a curvature, on geodesics from tangent vectors."""

    def __init__(self, settings: Settings, curvature: float | None = None) -> None:
        super().__init__(settings.radius, settings.temperature)
        self.embeddings, self.curvature = settings.link_embeddings, curvature

    def forward(self, e: Tensor, pairs: Tensor) -> Tensor:
        if self.embeddings != "plain":
            e = F.normalize(e - e.mean(0) if self.embeddings == "centered" else e)
        if self.curvature is None:
            return super().forward(e, pairs)
        # A tangent vector v ends 2‖v‖ from the origin. Halved, r and t mean the same in each space.
        points = ops.expmap0(e / 2, self.curvature)
        return (self.r - ops.pair_sqdist(points, pairs, self.curvature)) / self.t
