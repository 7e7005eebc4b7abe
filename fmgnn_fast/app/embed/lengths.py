"""The lengths of shortest paths inside each component of a graph, from all or some of its nodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

ALL_PAIRS_NODES = 8192  # a larger component keeps the lengths from a sample of its nodes
_OF_THE_LARGEST, _OF_THE_OTHERS = 2**27, 2**25  # lengths that are kept, where that is possible
_LEAST_SOURCES, _MOST_SOURCES = 40, 4096
BLOCK = 2**22  # lengths that are found, or scored, at once

# Float64 holds a short edge beside a long one, and a curvature in their unit, within these limits.
MOST_SPAN, MOST_LENGTH = 1e9, 1e50


class Pairs(NamedTuple):
    ends: np.ndarray  # [2, P], ascending in the first row
    lengths: np.ndarray  # [P]

    def where(self, is_kept: np.ndarray) -> "Pairs":
        return Pairs(self.ends[:, is_kept], self.lengths[is_kept])


class Group(NamedTuple):
    """Components of one size, whose nodes follow one another from `first` on."""

    first: int
    sources: np.ndarray  # [S]: places in each component
    lengths: np.ndarray  # [S, components, size]

    @property
    def size(self) -> int:
        return self.lengths.shape[2]

    @property
    def nodes(self) -> slice:
        return slice(self.first, self.first + self.lengths[0].size)

    @property
    def is_sampled(self) -> bool:
        return len(self.sources) < self.size

    @property
    def trained(self) -> slice:
        """The sources to train on. Of sampled ones, the last eighth is held out for the score."""
        return slice(0, len(self.sources) - self.is_sampled * max(1, len(self.sources) // 8))

    @property
    def scored(self) -> slice:
        return slice(self.is_sampled * self.trained.stop, len(self.sources))

    def pairs(self, sources: slice, is_chosen: np.ndarray | None = None) -> Pairs:
        """Pairs each node, or each chosen one, with these sources of its component but itself."""
        some = slice(None) if is_chosen is None else is_chosen[self.nodes]
        nodes = np.arange(self.first, self.nodes.stop, dtype=np.int32)[some, None]
        firsts = nodes - (nodes - self.first) % self.size
        ends = np.broadcast_arrays(nodes, firsts + self.sources[sources].astype(np.int32))
        others = ends[0] != ends[1]
        lengths = self.lengths[sources].reshape(-1, self.lengths[0].size).T[some][others]
        return Pairs(np.stack([end[others] for end in ends]), lengths)

    def mean_paths(self) -> np.ndarray:
        some = self.lengths[: max(1, BLOCK // self.lengths[0].size)].transpose(1, 0, 2)
        return some[some > 0].reshape(len(some), -1).mean(1)


class Lengths:
    """The path lengths of a graph, whose nodes it numbers by component, with the largest first.

    `nodes[u]` is the graph's number of u.

    The largest component is a group of its own, and isolated nodes are in none. Lengths are held
    in the `unit` of the longest mean path of any component, which suits float32 for any weights.
    """

    def __init__(self, graph: sparse.csr_array, seed: int) -> None:
        self.components, component = csgraph.connected_components(graph, directed=False)
        sizes = np.bincount(component)
        self.nodes = np.lexsort((component, -sizes[component]))
        self.sizes = np.sort(sizes)[::-1]
        self.number = np.argsort(self.nodes)
        longest = float(graph.data.max())
        graph = (graph[self.nodes][:, self.nodes] if self.components > 1 else graph) / longest

        largest, others = int(self.sizes[0]), self.sizes[1:]
        of_largest = largest if largest <= ALL_PAIRS_NODES else _sources(_OF_THE_LARGEST, largest)
        of_others = _sources(_OF_THE_OTHERS, int(others[others > _LEAST_SOURCES].sum()))
        random = np.random.default_rng(seed)
        self.groups = [_group(graph, 0, 1, largest, of_largest, random)]
        for size, count in np.stack(np.unique(others[others > 1], return_counts=True)).T[::-1]:
            first = self.groups[-1].nodes.stop
            self.groups.append(_group(graph, first, int(count), int(size), of_others, random))

        mean = max(group.mean_paths().max() for group in self.groups)
        for group in self.groups:
            group.lengths[...] /= mean
        self.unit = longest * float(mean)
        self.edges = _direct_edges(graph / float(mean))

    def facts(self) -> dict[str, int]:
        sampled = any(group.is_sampled for group in self.groups)
        return {"components": int(self.components), "sampled": sampled}


def undirected(ends: np.ndarray, weights: np.ndarray, count: int) -> sparse.csr_array:
    """Returns the edges' symmetric matrix. Of several between two nodes, the shortest counts."""
    low, high = np.sort(ends.astype(np.int64), axis=0)
    shortest_first = np.argsort(weights, kind="stable")
    kept = shortest_first[np.unique((low * count + high)[shortest_first], return_index=True)[1]]
    ends32 = low[kept].astype(np.int32), high[kept].astype(np.int32)  # as scipy's paths take them
    upper = sparse.csr_array((weights[kept], ends32), shape=(count, count), dtype=np.float64)
    return upper + upper.T


def within_limits(graph: sparse.csr_array, name_of: Callable[[int], str]) -> sparse.csr_array:
    """Refuses lengths that points cannot hold. A huge edge that no path needs is dropped."""
    needed = graph
    if graph.data.max() / MOST_SPAN > graph.data.min():
        needed = csgraph.minimum_spanning_tree(graph)
        graph.data[graph.data / graph.shape[0] > needed.data.max()] = 0
        graph.eliminate_zeros()
    edges, shortest, longest = needed.tocoo(), needed.data.min(), needed.data.max()
    if longest / MOST_SPAN > shortest:
        cause = (
            f"the longest may be {MOST_SPAN:.0e} times the shortest. Merge the ends of the "
            "shortest edges, or leave out the longest"
        )
    elif shortest < 1 / MOST_LENGTH or longest > MOST_LENGTH:
        cause = f"they must lie between {1 / MOST_LENGTH:g} and {MOST_LENGTH:g}. Use another unit"
    else:
        return graph
    first, second = (
        f"{edges.data[e]:g} (from {name_of(edges.row[e])!r} to {name_of(edges.col[e])!r})"
        for e in (edges.data.argmin(), edges.data.argmax())
    )
    raise ValueError(
        f"the weights range from {first} to {second}, which float64 points cannot hold: {cause}"
    )


def _sources(lengths: int, nodes: int) -> int:
    return int(np.clip(lengths // max(nodes, 1), _LEAST_SOURCES, _MOST_SOURCES))


def _group(
    graph: sparse.csr_array,
    first: int,
    count: int,
    size: int,
    most_sources: int,
    random: np.random.Generator,
) -> Group:
    if count * size < graph.shape[0]:
        graph = graph[first : first + count * size, first : first + count * size]
    sources = random.permutation(size)[:most_sources]
    lengths = np.empty((len(sources), count, size), np.float32)
    if count == 1:
        for row in range(0, len(sources), step := max(1, BLOCK // size)):
            some = slice(row, row + step)
            lengths[some, 0] = csgraph.dijkstra(graph, indices=sources[some])
    else:  # one search serves a source in each component
        for found, source in zip(lengths, sources, strict=True):
            starts = source + size * np.arange(count)
            found[:] = csgraph.dijkstra(graph, indices=starts, min_only=True).reshape(count, size)
    return Group(first, sources, lengths)


def _direct_edges(graph: sparse.csr_array) -> Pairs:
    """The edges, in both directions, that are surely shortest paths. Each node has some.

    A detour takes another edge at each end, so it is no shorter than those two ends' shortest.
    """
    edges = graph.tocoo()
    shortest = np.full(graph.shape[0], np.inf)
    np.minimum.at(shortest, edges.row, edges.data)
    direct = edges.data <= shortest[edges.row] + shortest[edges.col]
    return Pairs(np.stack([edges.row, edges.col])[:, direct], edges.data[direct].astype(np.float32))
