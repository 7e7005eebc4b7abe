"""Graphs by name, as PyG `Data`."""

import pickle
from pathlib import Path

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.utils import to_undirected

from fmgnn_fast.training.generated import generate

PLANETOID = ("Cora", "CiteSeer", "PubMed")
GENERATED = "generated"


class DataError(Exception):
    """Data that cannot be found, read or used. The message is meant for the user."""


def canonical_name(name: str) -> str:
    names = (*PLANETOID, GENERATED)
    for known in names:
        if known.lower() == name.lower():
            return known
    raise DataError(f"unknown dataset {name!r}: choose one of {', '.join(names)}")


def load(name: str, root: Path) -> Data:
    """A graph with sparse features of unit length, labels, and masks for the three splits."""
    name = canonical_name(name)
    if name == GENERATED:
        return _generated()
    data = _planetoid(name, root)
    data.x = F.normalize(data.x).to_sparse_csr()
    return data


def _generated() -> Data:
    data = generate(4000, 32_000, features=512, classes=8, words=20)
    data.edge_index = to_undirected(data.edge_index)
    ids = torch.arange(data.num_nodes)
    data.train_mask, data.test_mask = ids < 400, ids >= 1000
    data.val_mask = ~(data.train_mask | data.test_mask)
    return data


def _planetoid(name: str, root: Path) -> Data:
    try:
        return Planetoid(str(root), name)[0]
    # The download goes through fsspec and aiohttp, whose errors share no base class.
    except Exception as error:
        damaged = isinstance(error, pickle.UnpicklingError | EOFError)
        raise DataError(
            f"cannot {'read' if damaged else 'read or download'} {name} "
            f"({type(error).__name__}: {error}). The folder {root / name / 'raw'} must hold the "
            f"files ind.{name.lower()}.* of github.com/kimiyoung/planetoid, in a writable place"
        ) from error
