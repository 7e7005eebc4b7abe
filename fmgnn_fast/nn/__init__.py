"""FMGNN and its parts, as PyTorch modules that take PyG's arguments."""

from fmgnn_fast.nn._conv import FMGNNConv
from fmgnn_fast.nn._decoder import FermiDiracDecoder
from fmgnn_fast.nn._fusion import ManifoldFusion
from fmgnn_fast.nn._hgcn import HGCNConv
from fmgnn_fast.nn._lorentz import LorentzBatchNorm, LorentzLinear
from fmgnn_fast.nn._model import FMGNN
from fmgnn_fast.nn._planes import HyperbolicMLR, PoincareLinear
from fmgnn_fast.nn._readout import CoresetReadout

__all__ = [
    "FMGNN",
    "CoresetReadout",
    "FMGNNConv",
    "FermiDiracDecoder",
    "HGCNConv",
    "HyperbolicMLR",
    "LorentzBatchNorm",
    "LorentzLinear",
    "ManifoldFusion",
    "PoincareLinear",
]
