"""A graph as the pipeline holds it, whether it came from files or from a PyG `Data`."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast import _checks
from fmgnn_fast.data.spill import in_slices
from fmgnn_fast.data.topology import Topology

if TYPE_CHECKING:
    import pyarrow as pa

SPLITS = ("train", "val", "test")
NO_LABEL = -1


@dataclass
class Dataset:
    topology: Topology
    x: Tensor | None = None  # [N, F] on the CPU, not scaled, perhaps mapped from disk
    y: np.ndarray | None = None  # [N]: a class or NO_LABEL
    masks: dict[str, np.ndarray] = field(default_factory=dict)  # the user's own split
    ids: pa.LargeStringArray | None = None
    labels: list[str] | None = None  # the name of each class
    columns: dict[str, Any] = field(default_factory=dict)  # where all this was in the files
    # float64 [F], if `x` holds differences from it: float32 would round a column that lies far
    # from 0 for its spread.
    x_origin: Tensor | None = None

    @property
    def num_nodes(self) -> int:
        return self.topology.num_nodes

    @property
    def num_features(self) -> int | None:
        return None if self.x is None else self.x.shape[1]

    def inputs(self, nodes: Tensor) -> Tensor:
        """What the network takes for these nodes: their features or, with none, their numbers."""
        return nodes if self.x is None else self.x.index_select(0, nodes).float()

    def describe(self) -> str:
        edges = self.topology.matrix.nnz // (1 if self.topology.directed else 2)
        parts = [f"{self.num_nodes:,} nodes", f"{edges:,} edges"]
        parts.append(f"{self.num_features:,} features" if self.num_features else "no features")
        if self.y is not None:
            parts.append(f"{(self.y >= 0).sum():,} labels in {self.y.max() + 1:,} classes")
        return ", ".join(parts)

    def digest(self) -> str:
        """Tells whether a run is resumed on the data that it began with."""
        matrix = self.topology.matrix
        arrays = [matrix.indptr, matrix.indices, matrix.data, self.y, *self.masks.values()]
        buffers = [] if self.ids is None else self.ids.buffers()[1:]
        digest = hashlib.sha256(repr((self.labels, self.columns, list(self.masks))).encode())
        for part in (*arrays, *buffers):
            digest.update(b"" if part is None else np.frombuffer(part, np.uint8).data)
        for rows in () if self.x is None else in_slices(self.x):
            digest.update(rows.float().contiguous().numpy().data)
        return digest.hexdigest()


def as_dataset(data: Data | Dataset, directed: bool, with_labels: bool = False) -> Dataset:
    if isinstance(data, Dataset):
        return data
    dataset = Dataset(topology_of(data, directed), _features(data))
    if with_labels:
        if data.y is None or data.y.is_floating_point():
            raise ValueError(f"data.y must hold integer classes, with {NO_LABEL} for no label")
        dataset.y = _per_node(data, "y").astype(np.int64)
        given = [name for name in SPLITS if f"{name}_mask" in data]
        dataset.masks = {name: _per_node(data, f"{name}_mask").astype(bool) for name in given}
    return dataset


def topology_of(data: Data, directed: bool) -> Topology:
    if not isinstance(data, Data):
        raise TypeError(f"data must be a torch_geometric.data.Data, got {type(data).__name__}")
    _checks.check_index_pairs("data.edge_index", data.edge_index, "E")
    edge_index, weights = _checks.unwrapped(data.edge_index).cpu(), data.edge_weight
    if not data.num_nodes:
        raise ValueError("data has no nodes")
    _checks.check_index_range("data.edge_index", edge_index, data.num_nodes)
    if weights is not None:
        count, weights = edge_index.shape[1], weights.detach().float().cpu()
        _checks.check_shape("data.edge_weight", weights, weights.shape == (count,), f"[{count}]")
        if not (weights.isfinite() & (weights >= 0)).all():
            raise ValueError("data.edge_weight must be finite and at least 0")
        weights = weights.numpy()
    return Topology.from_edges(edge_index.numpy(), weights, data.num_nodes, directed)


def _features(data: Data) -> Tensor | None:
    if data.x is None:
        return None
    x, nodes = torch.as_tensor(data.x).detach().to_dense().cpu(), data.num_nodes
    fits = x.dim() == 2 and x.shape[0] == nodes and x.shape[1] > 0
    _checks.check_shape("data.x", x, fits, f"[{nodes}, F]")
    finite = torch.cat([rows.float().isfinite().all(1) for rows in in_slices(x)])
    if not finite.all():
        raise ValueError(f"data.x must be finite, but row {int(finite.byte().argmin())} is not")
    return x


def _per_node(data: Data, name: str) -> np.ndarray:
    values, nodes = data[name], data.num_nodes
    fits = values.shape in ((nodes,), (nodes, 1))
    _checks.check_shape(f"data.{name}", values, fits, f"[{nodes}]")
    return values.flatten().cpu().numpy()
