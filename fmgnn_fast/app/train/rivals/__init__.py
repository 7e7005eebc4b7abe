"""The models that the paper compares FMGNN with.

They lie here, and not among the experiments, because `fit(model="gcn")` trains them and `load`
builds them from a folder. The experiments import both of those.
"""

from fmgnn_fast.app.train.randomness import Dropout
from fmgnn_fast.app.train.rivals.gil import GIL, LinkDecoder
from fmgnn_fast.app.train.rivals.h2h_gcn import H2HGCN
from fmgnn_fast.app.train.rivals.layers import CURVATURES, GAT, SAGE, Conv, FlatConv, Step
from fmgnn_fast.app.train.rivals.stack import Stack
from fmgnn_fast.app.train.settings import Settings

__all__ = [
    "CURVATURES",
    "GAT",
    "GIL",
    "H2HGCN",
    "SAGE",
    "Conv",
    "FlatConv",
    "LinkDecoder",
    "Stack",
    "Step",
    "build_rival",
]


def build_rival(
    settings: Settings, width: int, classes: int | None, dropout: Dropout
) -> GIL | H2HGCN | Stack:
    kinds: dict[str, type[GIL | H2HGCN]] = {"gil": GIL, "h2h-gcn": H2HGCN}
    return kinds.get(settings.model, Stack)(settings, width, classes, dropout)
