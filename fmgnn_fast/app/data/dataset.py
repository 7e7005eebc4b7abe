"""A graph as training holds it, whether it came from files or from a PyG `Data`."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fmgnn_fast import limits
from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.labels import Kinds, labels_of, masks_of, strata
from fmgnn_fast.app.data.topology import Edges, Topology, hashed
from fmgnn_fast.app.files import id_arrays, spill
from fmgnn_fast.app.files.label import Label
from fmgnn_fast.app.files.matrices import take_rows, to_matrix, to_tensor
from fmgnn_fast.app.processes.division import ALONE, Division

if TYPE_CHECKING:
    import pyarrow as pa
    from torch_geometric.data import Data

    from fmgnn_fast.app.data.splits import PerClass, Shares

# The entries of `Dataset.columns` that a digest covers. Saved checkpoints depend on this list.
_DIGESTED = ("source", "target", "weight", "id", "label", "features", "edge_header", "node_header")
FAR = 2.0**52  # from here on, float64 has no room for a fraction
_LARGEST_FEATURE = 1e290  # a sum over the nodes has to fit in float64
_WEIGHTS_IN_FLOAT32 = 1e-25, 1e25
_COMPARED_ROWS, _ROUNDING = 64, 1e-3  # of the processes' features; the latter is of a column's size


class DataError(ValueError):
    """Data that cannot be found, read or used. The message is meant for the user."""


class Published(NamedTuple):
    """What it takes to train on a public data set as its published scores were."""

    edge_index: Tensor  # in the files' order, on which GAT's dropout depends
    split: PerClass | Shares | None = None  # draws the split of the nodes, if there are no masks
    metric: str = "accuracy"  # of the classes


@dataclass
class Dataset:
    """A graph may be divided among the processes, which then have to read it together.

    Each holds its own nodes' rows of the edges, of `x` and of the `vectors`, and all the rest.
    """

    topology: Topology
    x: Tensor | None = None  # [N, F] on the CPU, not scaled; dense, mapped from disk, or CSR
    # [N]: a class or NO_LABEL. Beside `label_columns`, it only groups the nodes for a split.
    y: np.ndarray | None = None
    ids: pa.LargeStringArray | None = None
    labels: list[str] | None = None  # the name of each class
    columns: dict[str, Any] = field(default_factory=dict)  # where all this was in the files
    # float64 [F], if `x` holds differences from it: float32 would round a column that lies far
    # from 0 for its spread.
    x_origin: Tensor | None = None
    label_columns: Sequence[Label] = ()  # unless the one label is the classes in `y`
    # The split of the nodes, if it is given: each mask is [N], or each [N, splits].
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    # The links `[2, n]` for "val" and "test", if that split is given.
    held_links: dict[str, np.ndarray] = field(default_factory=dict)
    users: int | None = None  # in a bipartite graph, the first so many nodes; the rest are items
    # [G + 1], if these are many graphs: the first node of each, and then the number of nodes.
    # `y`, `ids`, `label_columns` and `masks` then have a row for each graph.
    graph_offsets: np.ndarray | None = None
    fingerprints: pa.LargeStringArray | None = None  # a hash of each graph's content
    weight_unit: float = 1.0  # the edges' weights have been divided by it
    published: Published | None = None
    # Gives the `Settings` that were tuned on this graph for the model of a name, if there are any.
    tuned: Callable[[str], Any] | None = None
    # In a run that goes on from a model: that model's checksum, and which rows [N] it was trained
    # or chosen on.
    start: str | None = None
    learned: np.ndarray | None = None
    # By network, inputs that were made for this graph: the features with their `input_hops`, or
    # learned vectors if the nodes are not those that it was trained on.
    vectors: dict[object, Tensor] = field(default_factory=dict)
    cache: dict[Any, Any] = field(default_factory=dict)  # scalings of `x`, which runs share

    @property
    def division(self) -> Division:
        return self.topology.division

    @property
    def num_nodes(self) -> int:
        return self.topology.num_nodes

    @property
    def num_features(self) -> int | None:
        return None if self.x is None else self.x.shape[1]

    @property
    def feature_entries(self) -> int:
        """How many numbers are stored as features."""
        if self.x is None or not self.x.is_sparse_csr:
            return self.num_nodes * (self.num_features or 0)
        return int(shares.total(self.division, self.x.values().numel()))

    @property
    def num_rows(self) -> int:
        """How many things can have a label."""
        return self.num_nodes if self.graph_offsets is None else len(self.graph_offsets) - 1

    @property
    def graph_sizes(self) -> np.ndarray:
        assert self.graph_offsets is not None
        return np.diff(self.graph_offsets)

    @property
    def graph_edges(self) -> np.ndarray:
        """Each graph's number of directed edges."""
        return np.diff(self.topology.matrix.indptr[self.graph_offsets]).astype(np.int64)

    @property
    def row_ids(self) -> pa.LargeStringArray:
        """The id of each thing that can have a label, or else its number.

        A whole graph goes by its content, since a later data set may number its graphs anew.
        """
        if self.fingerprints is not None:
            return self.fingerprints
        return id_arrays.numbers(self.num_rows) if self.ids is None else self.ids

    @property
    def num_splits(self) -> int:
        """How many splits the masks give."""
        return max((mask[0].size for mask in self.masks.values()), default=0)

    @property
    def has_classes(self) -> bool:
        """Whether there is one label, which is the classes in `y`."""
        return self.y is not None and not self.label_columns

    @property
    def every_label(self) -> Sequence[Label]:
        if self.y is None or self.label_columns:
            return self.label_columns
        return [Label("label", "classes", self.y, self.labels)]

    def truth(self, rows: np.ndarray) -> np.ndarray:
        """Returns these rows' labels side by side, in float64 and with NaN in the gaps."""
        return np.hstack([label.truth(rows) for label in self.every_label])

    @property
    def node_metric(self) -> str:
        return self.published.metric if self.published else "accuracy"

    @property
    def has_unit_rows(self) -> bool:
        return self.published is not None and self.x is not None and self.x.is_sparse_csr

    def edges(self) -> Edges:
        return Edges(self.published.edge_index) if self.published else self.topology.edges()

    def features(self, nodes: np.ndarray) -> Tensor:
        """Returns these nodes' rows of `x`."""
        assert self.x is not None
        return shares.table_rows(self.division, self.x, nodes)

    def feature_slices(self) -> Iterator[Tensor]:
        """Dense copies of all nodes' features, a few rows at a time."""
        if self.x is not None:
            yield from map(
                Tensor.to_dense, shares.table_slices(self.division, self.x, self.num_nodes)
            )

    def own_feature_slices(self) -> Iterator[Tensor]:
        """As `feature_slices`, for this process's nodes alone."""
        if self.x is not None:
            own = np.arange(len(self.x))
            step = spill.rows_per_slice(self.x.shape[1] * shares.thinning(self.division))
            for first in range(0, len(own), step):
                yield take_rows(self.x, own[first : first + step]).to_dense()

    def describe(self) -> str:
        edges = self.topology.num_edges // (1 if self.topology.directed else 2)
        parts = [f"{self.num_nodes:,} nodes", f"{edges:,} edges"]
        if self.users is not None:
            parts[0] = f"{self.users:,} users, {self.num_nodes - self.users:,} items"
        if self.graph_offsets is not None:
            parts.insert(0, f"{self.num_rows:,} graphs")
        parts.append(f"{self.num_features:,} features" if self.num_features else "no features")
        if len(labels := self.every_label) > 1:
            parts += [f"{label.name}: {label.describe()}" for label in labels]
        elif labels:
            parts.append(labels[0].describe())
        return ", ".join(parts)

    def digest(self) -> str:
        """Returns a checksum, which shows whether a run is resumed on the data it began with.

        It is the same with any number of processes.
        """
        arrays = [self.y, *self.masks.values(), self.graph_offsets]
        arrays += [np.ascontiguousarray(links) for links in self.held_links.values()]
        arrays += [] if self.users is None else [np.array([self.users])]
        arrays += [np.ascontiguousarray(label.values) for label in self.label_columns]
        buffers = [] if self.ids is None else self.ids.buffers()[1:]
        columns = {key: value for key, value in self.columns.items() if key in _DIGESTED}
        digest = hashlib.sha256(repr((self.labels, columns, list(self.masks))).encode())
        for label in self.label_columns:
            digest.update(repr((label.name, label.kind, label.names)).encode())
        digest.update((self.start or "").encode())
        for part in chain(self._matrix_arrays(), arrays, buffers):
            digest.update(b"" if part is None else np.frombuffer(part, np.uint8).data)
        for rows in self.feature_slices():
            exact = rows if self.x_origin is None else rows + self.x_origin
            digest.update(exact.float().contiguous().numpy().data)
        return digest.hexdigest()

    def digits_digest(self) -> str | None:
        """Returns a checksum of the exact features, or None if `digest` has not rounded them."""
        if self.x is None or (self.x_origin is None and not is_wide(self.x.dtype)):
            return None
        digest = hashlib.sha256(b"" if self.x_origin is None else self.x_origin.numpy().tobytes())
        for rows in self.feature_slices():
            digest.update(rows.double().contiguous().numpy().data)
        return digest.hexdigest()

    def _matrix_arrays(self) -> Iterator[np.ndarray]:
        """Yields the whole matrix's offsets, indices and values, as a lone process has them."""
        topology = self.topology
        dtype = topology.matrix.indptr.dtype if self.division.is_alone else np.int32
        dtype = np.int64 if topology.num_edges >= 2**31 else dtype
        yield shares.offsets_of(topology.degrees).astype(dtype)
        yield from (rows.indices.astype(dtype, copy=False) for rows in topology.slices())
        yield from (rows.data for rows in topology.slices())


def is_wide(dtype: torch.dtype) -> bool:
    """Whether the dtype has numbers that float32 cannot hold."""
    return dtype.itemsize >= 4 and dtype != torch.float32


def as_dataset(
    data: Data | Dataset,
    directed: bool,
    with_labels: bool = False,
    kinds: Kinds = None,
    division: Division = ALONE,
) -> Dataset:
    if isinstance(data, Dataset):
        return data
    dataset = Dataset(topology_of(data, directed, may_be_wide=True, division=division))
    if data.x is not None:
        x, dataset.x_origin = _from_an_origin(_features(data))
        _check_same_features(x, division)
        dataset.x = _own_share(x, division)
    if not with_labels:
        return dataset
    rows = dataset.num_rows
    return labelled(dataset, labels_of(data.y, kinds, rows), masks_of(data, rows))


def divided(data: Dataset, division: Division) -> Dataset:
    """Returns this process's share of a graph that all processes hold, unless it is divided."""
    if division.is_alone or not data.division.is_alone:
        return data
    topology = Topology(data.topology.matrix[division.own], data.topology.directed, division)
    x = None if data.x is None else _own_share(data.x, division)
    return replace(data, topology=topology, x=x, cache={})


def _check_same_features(x: Tensor, division: Division) -> None:
    """Compares a few rows, which unlike machines may have rounded differently."""
    if division.is_alone:
        return
    own = take_rows(x, np.linspace(0, len(x) - 1, _COMPARED_ROWS, dtype=np.int64))
    own = own.to_dense().double()
    first = division.from_first(lambda: own)
    slack = _ROUNDING * first.abs().amax(0)
    are_close = own.shape == first.shape and bool(((own - first).abs() <= slack).all())
    division.check_same("features", lambda: are_close)


def _own_share(x: Tensor, division: Division) -> Tensor:
    """Of a dense table it is a view, so that a mapped one stays on its disk."""
    if division.is_alone:
        return x
    return to_tensor(to_matrix(x)[division.own]) if x.is_sparse_csr else x[division.own]


def labelled(
    data: Dataset, labels: Sequence[Label], masks: dict[str, np.ndarray] | None = None
) -> Dataset:
    """The same graph with these labels, and with this split if one is given."""
    data = replace(data, masks=masks or data.masks)
    if len(labels) == 1 and labels[0].kind == "classes":
        return replace(data, y=labels[0].values, labels=labels[0].names, label_columns=())
    y = strata(labels) if labels else None
    if y is not None and data.masks:  # no split is drawn, so `y` need tell nothing of a test label
        y = y.clip(max=0)
    return replace(data, y=y, labels=None, label_columns=labels)


def with_weight_unit(data: Dataset, unit: float) -> Dataset:
    """The same graph, with its weights as float32 multiples of this one."""
    matrix = data.topology.matrix
    if matrix.dtype == bool or (unit == data.weight_unit and matrix.dtype == np.float32):
        return data
    with np.errstate(over="ignore"):
        weights = np.divide(matrix.data, unit / data.weight_unit, dtype=float).astype(np.float32)
    # However light an edge is, it stays a link.
    parts = weights.clip(np.finfo(np.float32).tiny), matrix.indices, matrix.indptr
    matrix = sparse.csr_array(parts, matrix.shape)
    if shares.anywhere(data.division, np.isinf(matrix @ np.ones(data.num_nodes, "f")).any()):
        raise DataError(
            f"the weights of a node's edges add up to over 3e38 times {unit:g}, the weight_unit: "
            "take their logarithms, or cap them"
        )
    return replace(data, topology=data.topology.with_matrix(matrix), weight_unit=unit)


def with_users(data: Dataset, count: Any) -> Dataset:
    """The same graph as a bipartite one, whose first `count` nodes are users."""
    users, matrix = operator.index(count), data.topology.matrix
    if not 0 < users < data.num_nodes:
        raise ValueError(f"users must be from 1 to {data.num_nodes - 1:,}, got {users:,}")
    of_users, of_items = np.split(matrix.indices, [matrix.indptr[data.division.size(users)]])
    if shares.anywhere(data.division, (of_users < users).any() or (of_items >= users).any()):
        raise ValueError(
            f"each edge must join a user, one of the first {users:,} nodes, to one of the others"
        )
    return replace(data, users=users)


def topology_of(
    data: Data, directed: bool, may_be_wide: bool = False, division: Division = ALONE
) -> Topology:
    """Checks the edges of `data`, and returns them.

    With `may_be_wide`, weights that are too extreme for float32 stay in float64, until
    `with_weight_unit` divides them.
    """
    from torch_geometric.data import Data  # the readers of files do not wait for PyG

    if not isinstance(data, Data):
        raise TypeError(f"data must be a torch_geometric.data.Data, got {type(data).__name__}")
    if not data.num_nodes:
        raise ValueError("data has no nodes")
    if data.num_nodes > (most := limits.LIMITS["nodes"]):
        raise ValueError(f"data has {data.num_nodes:,} nodes, and the limit is {most:,}")
    edge_index = limits.as_index_pairs("data.edge_index", data.edge_index, data.num_nodes)
    weights = data.edge_weight
    if weights is not None:
        count, weights = edge_index.shape[1], as_tensor(weights)
        weights = weights.double() if may_be_wide and _is_extreme(weights) else weights.float()
        _check_shape("data.edge_weight", weights, weights.shape == (count,), f"[{count}]")
        if not (weights.isfinite() & (weights >= 0)).all():
            raise ValueError("data.edge_weight must be finite and at least 0")
        weights = weights.numpy()
    ends = edge_index.numpy()
    if not division.is_alone:
        is_own = _own_edges(ends, data.num_nodes, directed, division)
        ends, weights = ends[:, is_own], None if weights is None else weights[is_own]
    return Topology.from_edges(ends, weights, data.num_nodes, directed, division)


def _own_edges(ends: np.ndarray, nodes: int, directed: bool, division: Division) -> np.ndarray:
    """Marks this process's share of the edges, and refuses processes that were given others.

    Both go by an edge's ends, since each process may list a set of edges in another order.
    """
    marks, checksum = [], 0
    for part in np.array_split(ends, 1 + ends.shape[1] // spill.rows_per_slice(8), 1):
        first, second = part if directed else (part.min(0), part.max(0))
        checksum += int(hashed(first.astype(np.int64) * nodes + second, salt=1).sum())
        marks.append(division.owner(second) == division.rank)
    division.check_same("edges", lambda: (nodes, checksum % 2**64))
    return np.concatenate(marks)


def _check_shape(name: str, values: Tensor, fits: bool, expected: str) -> None:
    if not fits:
        raise ValueError(f"{name} must have shape {expected}, got {list(values.shape)}")


def _is_extreme(weights: Tensor) -> bool:
    wide = weights.double()
    return bool(((wide > 0) & (wide != wide.clamp(*_WEIGHTS_IN_FLOAT32))).any())


def as_tensor(values: Any) -> Tensor:
    """Converts without losing digits, where torch would round a list to float32.

    A date becomes a count in its own unit.
    """
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if sparse.issparse(values):
        return to_tensor(values)
    array = np.ascontiguousarray(values)
    if array.dtype.kind in "mM":
        is_gap, array = np.isnat(array), array.view(np.int64)
        array = np.where(is_gap, np.nan, array) if is_gap.any() else array
    return torch.as_tensor(array)


def _features(data: Data) -> Tensor:
    x, nodes = as_tensor(data.x), data.num_nodes
    fits = x.dim() == 2 and x.shape[0] == nodes and x.shape[1] > 0
    _check_shape("data.x", x, fits, f"[{nodes}, F]")
    if x.is_complex():
        raise ValueError(f"data.x must hold real numbers, got {x.dtype}")
    if x.layout == torch.strided:
        slices = x.split(spill.rows_per_slice(x.shape[1]))
        bad = torch.cat([~_is_usable(rows).all(1) for rows in slices]).nonzero()
    else:
        x = x.to_sparse_csr()
        x = x if is_wide(x.dtype) else x.float()
        bad_entries = (~_is_usable(x.values())).nonzero()
        bad = torch.searchsorted(x.crow_indices().long(), bad_entries, right=True) - 1
    if len(bad):
        limit = f", and below {_LARGEST_FEATURE:g}" * (x.dtype == torch.float64)
        raise ValueError(f"data.x must be finite{limit}, but row {int(bad[0])} is not")
    return x


def _is_usable(values: Tensor) -> Tensor:
    is_double = values.dtype == torch.float64
    return values.abs() < _LARGEST_FEATURE if is_double else values.float().isfinite()


def _from_an_origin(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns `x` and `x_origin`. Only whole numbers that float64 would round need an origin."""
    origin = None
    if x.dtype in (torch.int64, torch.uint64):
        first = take_rows(x, np.array([0])).to_dense()[0].double()
        if (is_far := first.abs() >= FAR).any():
            origin = first * is_far
    if x.is_sparse_csr and origin is not None:
        columns = x.col_indices().long()
        origin *= columns.bincount(minlength=len(origin)) == len(x)  # a missing entry stays 0
        parts = (
            x.crow_indices(),
            x.col_indices(),
            torch.from_numpy(_less(x.values(), origin[columns])),
        )
        x = torch.sparse_csr_tensor(*parts, x.shape)
    elif origin is not None:
        x = spill.collect(_less(rows, origin) for rows in x.split(spill.rows_per_slice(x.shape[1])))
    return x.double() if x.is_sparse_csr and is_wide(x.dtype) else x, origin


def _less(whole_numbers: Tensor, origin: Tensor) -> np.ndarray:
    """Returns `whole_numbers - origin` in float64, without rounding them first.

    A 64-bit integer without its last 11 bits fits in float64, so those are added afterwards.
    """
    last_bits = whole_numbers.numpy() % 2**11
    return (whole_numbers.numpy() - last_bits).astype(float) - origin.numpy() + last_bits
