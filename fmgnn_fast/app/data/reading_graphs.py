"""Many graphs from their files, as the parts of one `Dataset`."""

from pathlib import Path

import numpy as np
from torch import Tensor

from fmgnn_fast.app.data.dataset import Dataset, labelled
from fmgnn_fast.app.data.reading import with_listed_labels
from fmgnn_fast.app.data.structure import fingerprints
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.files.graph_files import read_graph_files
from fmgnn_fast.app.files.layout import Dialect, Layout
from fmgnn_fast.app.files.matrices import take_rows


def read_graphs(
    edges: Path,
    nodes: Path | None,
    graphs: Path | None,
    layout: Layout,
    dialect: Dialect,
    *,
    directed: bool = False,
) -> Dataset:
    files = read_graph_files(edges, nodes, graphs, layout, dialect)
    offsets = np.append(0, np.cumsum(files.sizes))
    topology = Topology.from_edges(files.ends, files.weights, int(offsets[-1]), directed)
    data = Dataset(topology, ids=files.ids, columns=files.layout.to_save(), graph_offsets=offsets)
    if (x := files.features.x) is not None:
        data.x, data.x_origin = _rearranged(x, files.feature_rows), files.features.origin
    if not files.listed.labels:
        return data
    data.fingerprints = fingerprints(data)
    # The table's rows, followed by gaps, are put in the order of the graphs.
    listed = files.listed
    data = with_listed_labels(data, listed, data.num_rows - len(listed.ids))
    labels = [label._replace(values=label.values[files.rows]) for label in data.every_label]
    return labelled(data, labels, {name: mask[files.rows] for name, mask in data.masks.items()})


def _rearranged(x: Tensor, rows: np.ndarray) -> Tensor:
    if x.is_sparse_csr:
        return take_rows(x, rows)
    parts = spill.split_by_work(rows, np.full(len(rows), x.shape[1]))
    return spill.collect(take_rows(x, part).numpy() for part in parts)
