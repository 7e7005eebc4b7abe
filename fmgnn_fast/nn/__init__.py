"""FMGNN and its parts, as PyTorch modules that take PyG's arguments."""

try:
    import torch_geometric as _pyg  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fmgnn_fast.nn needs PyG: pip install torch-geometric scikit-learn", name="torch_geometric"
    ) from error

from fmgnn_fast.nn._conv import FMGNNConv
from fmgnn_fast.nn._decoder import FermiDiracDecoder
from fmgnn_fast.nn._fusion import ManifoldFusion
from fmgnn_fast.nn._hgcn import HGCNConv
from fmgnn_fast.nn._kge_models import AttH, MuRP, RotH
from fmgnn_fast.nn._lorentz import LorentzBatchNorm, LorentzLinear
from fmgnn_fast.nn._model import FMGNN
from fmgnn_fast.nn._planes import HyperbolicMLR, PoincareLinear
from fmgnn_fast.nn._readout import CoresetReadout

__all__ = [
    "FMGNN",
    "AttH",
    "CoresetReadout",
    "FMGNNConv",
    "FermiDiracDecoder",
    "HGCNConv",
    "HyperbolicMLR",
    "LorentzBatchNorm",
    "LorentzLinear",
    "ManifoldFusion",
    "MuRP",
    "PoincareLinear",
    "RotH",
]
