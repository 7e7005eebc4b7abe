"""FMGNN and its parts, as PyTorch modules that take PyG's arguments."""

try:
    import torch_geometric as _pyg  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fmgnn_fast.nn needs PyG: pip install torch-geometric scikit-learn", name="torch_geometric"
    ) from error

from fmgnn_fast.nn._conv import FMGNNConv
from fmgnn_fast.nn._conv2d import LorentzConv2d, PoincareConv2d
from fmgnn_fast.nn._decoder import FermiDiracDecoder
from fmgnn_fast.nn._fusion import ManifoldFusion
from fmgnn_fast.nn._hgcn import HGCNConv
from fmgnn_fast.nn._kge_models import AttH, MuRP, RotH
from fmgnn_fast.nn._lorentz import LorentzBatchNorm, LorentzBatchNorm2d, LorentzLinear
from fmgnn_fast.nn._model import FMGNN
from fmgnn_fast.nn._planes import HyperbolicMLR, PoincareLinear
from fmgnn_fast.nn._poincare import PoincareBatchNorm2d, PoincareReLU, PoincareResidual
from fmgnn_fast.nn._pool2d import LorentzAvgPool2d, PoincareAvgPool2d, PoincareMaxPool2d
from fmgnn_fast.nn._readout import CoresetReadout

__all__ = [
    "FMGNN",
    "AttH",
    "CoresetReadout",
    "FMGNNConv",
    "FermiDiracDecoder",
    "HGCNConv",
    "HyperbolicMLR",
    "LorentzAvgPool2d",
    "LorentzBatchNorm",
    "LorentzBatchNorm2d",
    "LorentzConv2d",
    "LorentzLinear",
    "ManifoldFusion",
    "MuRP",
    "PoincareAvgPool2d",
    "PoincareBatchNorm2d",
    "PoincareConv2d",
    "PoincareLinear",
    "PoincareMaxPool2d",
    "PoincareReLU",
    "PoincareResidual",
    "RotH",
]
