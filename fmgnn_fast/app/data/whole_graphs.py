"""Many graphs of PyG, as the parts of one `Dataset` with a label for each part."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from fmgnn_fast import limits
from fmgnn_fast.app.data.dataset import Dataset, as_dataset, as_tensor, labelled
from fmgnn_fast.app.data.labels import Kinds, labels_of, masks_of
from fmgnn_fast.app.data.structure import fingerprints
from fmgnn_fast.app.files.names import NO_LABEL, SPLITS

# A data set of PyG, a list of `Data` or a `Batch`.
Graphs: TypeAlias = Iterable[Data] | Data | Dataset

_log = logging.getLogger("fmgnn_fast")


def are_graphs(data: Any) -> bool:
    """Whether this is meant as many graphs, and not as one."""
    if isinstance(data, Dataset):
        return data.graph_offsets is not None
    if isinstance(data, Data):
        return isinstance(data, Batch) and _has_a_label_for_each_graph(data)
    return isinstance(data, torch.utils.data.Dataset | list | tuple)


def _has_a_label_for_each_graph(batch: Any) -> bool:
    return batch.y is not None and len(batch.y) == batch.num_graphs != batch.num_nodes


def as_graphs(
    data: Graphs, directed: bool, with_labels: bool = False, kinds: Kinds = None
) -> Dataset:
    """Checks the graphs and joins them. A lone `Data` is one graph."""
    if isinstance(data, Dataset):
        if data.graph_offsets is None:
            raise ValueError("the data was read as one graph, and not as many")
        return data
    graphs = _listed(data)
    sizes = [graph.num_nodes or 0 for graph in graphs]
    if 0 in sizes:
        raise ValueError(f"graph {sizes.index(0)} has no nodes. One with no edge needs num_nodes")
    offsets = np.append(0, np.cumsum(sizes))
    ends = [_edges(number, graph, sizes[number]) for number, graph in enumerate(graphs)]
    joined = Data(
        x=_features(graphs, sizes),
        edge_index=torch.cat(
            [own + int(first) for own, first in zip(ends, offsets, strict=False)], 1
        ),
        edge_weight=_weights(graphs, [own.shape[1] for own in ends]),
        num_nodes=int(offsets[-1]),
    )
    dataset = replace(as_dataset(joined, directed), graph_offsets=offsets)
    if not with_labels:
        return dataset
    dataset.fingerprints = fingerprints(dataset)
    if any(graph.edge_attr is not None for graph in graphs):
        _log.info("The graphs' edge_attr is left out: only edge_weight is read")
    names = [f"{split}_mask" for split in SPLITS]
    masks = {name: _rows(graphs, name, False) for name in names if any(name in g for g in graphs)}
    labels = labels_of(_rows(graphs, "y", NO_LABEL), kinds, len(graphs))
    return labelled(dataset, labels, masks_of(masks, len(graphs)))


def _listed(data: Any) -> list[Data]:
    if isinstance(data, Batch):
        graphs = data.to_data_list()
    elif isinstance(data, Data) and data.batch is not None:
        raise TypeError("data has a batch vector but is no Batch: pass a list of its graphs")
    elif isinstance(data, Data | HeteroData | str) or not hasattr(data, "__len__"):
        graphs = [data]
    else:
        graphs = [*data]
    if not graphs:
        raise ValueError("data holds no graphs")
    for graph in graphs:
        if not isinstance(graph, Data) or (isinstance(graph, Batch) and graph.num_graphs > 1):
            kind = type(graph).__name__
            raise TypeError(f"each graph must be one torch_geometric.data.Data, got {kind}")
    return graphs


def _edges(number: int, graph: Data, size: int) -> Tensor:
    if graph.edge_index is None and "adj_t" in graph:
        raise ValueError(f"graph {number} has adj_t, and needs edge_index")
    if graph.edge_index is None or not as_tensor(graph.edge_index).numel():
        return torch.empty(2, 0, dtype=torch.long)
    return limits.as_index_pairs(f"edge_index of graph {number}", graph.edge_index, size).long()


def _features(graphs: Sequence[Data], sizes: list[int]) -> Tensor | None:
    tables = [
        torch.empty(size, 0) if g.x is None else as_tensor(g.x)
        for g, size in zip(graphs, sizes, strict=True)
    ]
    tables = [x[:, None] if x.dim() == 1 else x for x in tables]
    for number, (x, size) in enumerate(zip(tables, sizes, strict=True)):
        if x.shape != (wanted := (size, tables[0].shape[-1])):
            found = "none" if graphs[number].x is None else list(x.shape)
            raise ValueError(f"x of graph {number} must have shape {list(wanted)}, got {found}")
    if not tables[0].shape[1]:
        return None
    is_sparse = any(x.layout != torch.strided for x in tables)
    return torch.cat([x.to_sparse_coo() for x in tables] if is_sparse else tables)


def _weights(graphs: Sequence[Data], counts: list[int]) -> Tensor | None:
    if all(graph.edge_weight is None for graph in graphs):
        return None
    parts = [as_tensor([] if graph.edge_weight is None else graph.edge_weight) for graph in graphs]
    for number, (weights, count) in enumerate(zip(parts, counts, strict=True)):
        if weights.shape != (count,):
            found = list(weights.shape)
            raise ValueError(
                f"edge_weight of graph {number} must have shape [{count}], got {found}"
            )
    return torch.cat(parts)


def _rows(graphs: Sequence[Data], name: str, gap: int) -> Tensor:
    """Returns `[G, L]`, each graph's attribute of this name. A graph without it has gaps."""
    given = {n: as_tensor(graph[name]) for n, graph in enumerate(graphs) if name in graph}
    if not given:
        raise ValueError(f"no graph has {name}, which must hold its classes, numbers or tags")
    widths = {values.numel() for values in given.values()}
    is_of_nodes = all(values.shape[:1] == (graphs[n].num_nodes,) for n, values in given.items())
    if is_of_nodes and (len(widths) > 1 or len(graphs) == 1):
        raise ValueError(
            f"{name} has a row for each node, and whole graphs need one for each graph. To learn "
            "the nodes' labels, pass one graph: dataset[0], or Batch.from_data_list(dataset)"
        )
    if len(widths) > 1:
        raise ValueError(f"{name} must have one size in all graphs, got {sorted(widths)[:5]}")
    known = torch.stack([values.flatten() for values in given.values()])
    if len(known) == len(graphs):
        return known
    known = known if known.is_floating_point() else known.long()
    is_nan = known.is_floating_point() and gap == NO_LABEL
    rows = known.new_full((len(graphs), known.shape[1]), torch.nan if is_nan else gap)
    return rows.index_copy_(0, torch.tensor([*given]), known)
