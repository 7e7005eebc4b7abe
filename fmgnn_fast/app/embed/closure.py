"""The transitive closure of a hierarchy, which is sampled and searched without being stored.

Each node takes its deepest parent as its parent in a spanning forest. Nodes are numbered in that
forest's preorder, so `v` lies on the path from `u` to its root if `v <= u < end[v]`. A node's other
ancestors lie on a few more such paths, its *branches*, each named by its lowest node, the *tip*. A
node with one parent shares its parent's branches, and a tree has none.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from fmgnn_fast.app.embed.draws import Array, library_of, replaced

MOST_BRANCHES = 100_000_000
_MOST_NAMED = 12


class Closure:
    """The ancestors of every node.

    `links [2, E]` holds children and their parents, in the graph's numbers, with no self-loop.
    `nodes[u]` is the graph's number of u, and everything else is in preorder numbers.
    """

    def __init__(self, links: np.ndarray, count: int, name_of: Callable[[int], str]) -> None:
        self.count = count
        order, parent, depth = _by_depth(links, count, name_of)
        self.number, size = _preorder(order, parent)
        self.nodes = np.argsort(self.number)
        self.parent = np.where(parent < 0, -1, self.number[parent])[self.nodes]
        self.depth, self.size = depth[self.nodes], size[self.nodes]
        self.end = np.arange(count) + self.size
        self._by_level = np.sort(self.depth * count + np.arange(count))

        children, parents = self.number[links]
        off_path = ~self._on_path(parents, children)
        self._index_branches(*self._find_tips(children[off_path], parents[off_path], order))

    def ancestor_at(self, nodes: Array, places: Array) -> Array:
        """Each node's ancestor at a place from 0 to its `ancestor_counts - 1`."""
        keys = places * self.count + nodes
        if len(self._tips):
            keys = replaced(keys, places >= self.depth[nodes], self._key_on_branch, nodes, places)
        return self._at_key(keys)

    def ancestors(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns two arrays: places in `nodes`, and for each an ancestor of the node there."""
        counts = self.ancestor_counts[nodes]
        rows = np.repeat(np.arange(len(nodes)), counts)
        places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        return rows, self.ancestor_at(nodes[rows], places)

    def includes(self, nodes: Array, candidates: Array) -> Array:
        """Which of `candidates [B, K]` are their row's node, or one of its ancestors."""
        found = self._on_path(candidates, nodes[:, None])
        if not len(self._tips):
            return found
        groups, nowhere = self._group[nodes], library_of(found).zeros_like(found)
        return found | replaced(nowhere, groups > 0, self._on_branches, groups, candidates)

    def sum_with_ancestors(self, values: np.ndarray, of_branches: float = 1) -> np.ndarray:
        """Sums `values [N]` over each node's path, plus `of_branches` times over its branches."""
        # A node's value holds from its place in preorder to the end of its subtree.
        on_path = np.cumsum(values - np.bincount(self.end, values, self.count + 1)[:-1])
        tops = self._at_depth(self._tips, self.depth[self._tips] + 1 - np.diff(self._before))
        on_branch = of_branches * (on_path[self._tips] - on_path[tops] + values[tops])
        return on_path + np.diff(np.append(0, np.cumsum(on_branch))[self._first])[self._group]

    def _on_path(self, upper: Array, lower: Array) -> Array:
        return (upper <= lower) & (lower < self.end.take(upper))

    def _on_branches(self, groups: Array, candidates: Array) -> Array:
        base = groups[:, None] * self.count
        next_tip = self._keys[library_of(base).searchsorted(self._keys, base + candidates)]
        return next_tip < base + self.end[candidates]

    def _key_on_branch(self, nodes: Array, places: Array) -> Array:
        entry = self._before[self._first[self._group[nodes]]] + places - self.depth[nodes]
        branch = library_of(entry).searchsorted(self._before, entry, side="right") - 1
        branch = branch.clip(0, len(self._tips) - 1)
        tips = self._tips[branch]
        return (self.depth[tips] - (entry - self._before[branch])) * self.count + tips

    def _at_depth(self, nodes: np.ndarray, depths: np.ndarray) -> np.ndarray:
        return self._at_key(depths * self.count + nodes)

    def _at_key(self, keys: Array) -> Array:
        """On a node's path, the one at a depth is the last of that depth before it in preorder.

        A key is `depth * count + node`.
        """
        last = library_of(keys).searchsorted(self._by_level, keys, side="right") - 1
        return self._by_level[last] % self.count

    def _find_tips(
        self, children: np.ndarray, parents: np.ndarray, order: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Groups the nodes that share branches. Returns each group's highest node and tips.

        Group 0 is that of the nodes without branches.
        """
        others = adjacency(children, parents, self.count)
        self._group = group = np.zeros(self.count, np.int64)
        heads, tips, total = [0], [np.zeros(0, np.int64)], 0
        groups, parent, starts = map(_items, (group, self.parent, others.indptr))
        for node in _items(self.number[order]) if others.nnz else ():
            if starts[node] == starts[node + 1]:
                groups[node] = groups[parent[node]] if parent[node] >= 0 else 0
                continue
            more = others.indices[starts[node] : starts[node + 1]]
            inherited = {groups[parent[node]], *group[more].tolist()}
            found = np.unique(np.concatenate([more, *(tips[one] for one in inherited)]))
            is_lowest = np.append(found[1:] >= self.end[found[:-1]], True)
            groups[node] = len(heads)
            heads.append(node)
            tips.append(found[is_lowest & ~self._on_path(found, np.asarray(node))])
            if (total := total + len(tips[-1])) > MOST_BRANCHES:
                raise ValueError(
                    "the hierarchy is too tangled: its nodes' ancestors lie on more than the "
                    f"limit of {MOST_BRANCHES:,} separate paths. Embed its distances instead"
                )
        return np.array(heads), tips

    def _index_branches(self, heads: np.ndarray, tips: list[np.ndarray]) -> None:
        """Numbers the ancestors on each group's branches, so that none is counted twice.

        A branch ends where it meets the next path on the way, in preorder, to the path of the
        group's highest node.
        """
        sizes = np.array([*map(len, tips)])
        self._first, self._tips = np.append(0, np.cumsum(sizes)), np.concatenate(tips)
        group = np.repeat(np.arange(len(heads)), sizes)
        self._keys = np.append(group * self.count + self._tips, len(heads) * self.count)
        head, base = heads[group], group * self.count
        following = np.minimum(self._keys[1:] - base, head)
        preceding = np.maximum(np.append(-1, self._keys[:-1])[:-1] - base, head)
        shared = self._shared_length(self._tips, np.where(self._tips < head, following, preceding))
        self._before = np.append(0, np.cumsum(self.depth[self._tips] + 1 - shared))
        self.ancestor_counts = self.depth + np.diff(self._before[self._first])[self._group]

    def _shared_length(self, nodes: np.ndarray, others: np.ndarray) -> np.ndarray:
        """How many nodes two paths have in common, by bisection on the depth."""
        low, high = np.zeros_like(nodes), self.depth[nodes] + 1
        while (open_ := np.flatnonzero(low < high)).size:
            middle = (low[open_] + high[open_]) // 2
            is_shared = self._on_path(self._at_depth(nodes[open_], middle), others[open_])
            low[open_[is_shared]] = middle[is_shared] + 1
            high[open_[~is_shared]] = middle[~is_shared]
        return low


def _items(array: np.ndarray) -> memoryview:
    """Returns a memoryview, whose items a loop in Python reaches in half the time of an array's."""
    return array.data


def adjacency(rows: np.ndarray, columns: np.ndarray, count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(count, count))


def _by_depth(
    links: np.ndarray, count: int, name_of: Callable[[int], str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes by their longest path from a root, and each one's deepest parent and depth.

    This is Kahn's algorithm, node by node: a chain has as many levels as nodes.
    """
    below = adjacency(links[1], links[0], count)
    waiting = np.bincount(below.indices, minlength=count)
    order, parent, depth = np.empty(count, np.int64), np.full(count, -1), np.zeros(count, np.int64)
    roots = np.flatnonzero(waiting == 0)
    order[: (found := len(roots))] = roots
    starts, children = _items(below.indptr), _items(below.indices)
    queue, left, parents, depths = map(_items, (order, waiting, parent, depth))
    for place in range(count):
        if place == found:
            raise ValueError(f"a hierarchy has no cycles, but {_a_cycle(links, waiting, name_of)}")
        node = queue[place]
        for child in children[starts[node] : starts[node + 1]]:
            left[child] -= 1
            if not left[child]:
                queue[found], parents[child], depths[child] = child, node, depths[node] + 1
                found += 1
    return order, parent, depth


def _a_cycle(links: np.ndarray, waiting: np.ndarray, name_of: Callable[[int], str]) -> str:
    """Finds a cycle and describes it.

    Each node that still waits for a parent has one that waits too, so a walk up must come round.
    """
    children, parents = links[:, waiting[links[1]] > 0]
    up = np.full(len(waiting), -1)
    up[children] = parents
    node, seen = int(children[0]), dict[int, int]()
    while node not in seen:
        seen[node] = len(seen)
        node = int(up[node])
    cycle = list(seen)[seen[node] :]
    names = [name_of(one) for one in cycle[:_MOST_NAMED]]
    names += [f"({len(cycle) - _MOST_NAMED:,} more)"] * (len(cycle) > _MOST_NAMED)
    return f"this is one, from child to parent: {' -> '.join([*names, names[0]])}"


def _preorder(order: np.ndarray, parent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's number in preorder, and the size of its subtree."""
    count = len(order)
    # The last entries stand for a root above all others, which a parent of -1 reaches.
    size, number, free = (
        np.ones(count + 1, np.int64),
        np.empty_like(order),
        np.zeros(count + 1, np.int64),
    )
    sizes, numbers, next_free, parents = map(_items, (size, number, free, parent))
    for node in _items(order)[::-1]:
        sizes[parents[node]] += sizes[node]
    for node in _items(order):
        numbers[node] = start = next_free[parents[node]]
        next_free[parents[node]], next_free[node] = start + sizes[node], start + 1
    return number, size[:-1]
