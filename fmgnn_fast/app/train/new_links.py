"""The likeliest links that a graph lacks, and the pairs on which a reranker learns to find them."""

from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fmgnn_fast import Index
from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.paths import look_up
from fmgnn_fast.app.data.topology import Topology
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.runs import search
from fmgnn_fast.app.train import inference
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.reranker import Evidence, Reranker, has_path

# A reranker learns from a sample of sources. It is cut short where paths join them to many nodes.
_LEAST_SOURCES, _MOST_SOURCES, _MOST_JOINED = 1000, 8000, 3e7
# Of each source it sees about so many pairs: by their paths, by distance, and drawn at random.
_BY_PATHS, _NEAREST, _DRAWN = 60, 10, 10
_MOST_FROM_AN_INDEX = 512  # a hub needs more candidates, which the exact search finds sooner


class Search:
    """Finds a network's likeliest new links. In a bipartite graph they lead from users to items.

    On a divided graph, each process holds and searches its own nodes' points, and gets all results.
    """

    def __init__(self, network: Network, data: Dataset, reranker: Reranker | None = None) -> None:
        self._network, self._data, self._reranker = network, data, reranker
        self._points = inference.link_points(network, data)
        self._division, self._first_target = data.division, data.users or 0
        self._candidates = self._points[self._division.size(self._first_target) :]

    def likeliest(
        self, nodes: np.ndarray, count: int, approximate: bool = False
    ) -> tuple[np.ndarray, Tensor]:
        """Returns each node's `count` best pairs `[2, P]`, best first, and their logits.

        For all nodes, the time of the exact search grows with N².
        """
        places, targets = self._nearest(nodes, count, approximate)
        if self._reranker is None:
            return (pairs := np.stack([nodes[places], targets])), self.logits(pairs)
        evidence, total = self._reranker.evidence(self._data), self._data.num_nodes
        nearest, keys, first = places * total + targets, [], 0
        with search.progress(len(nodes), is_exact=False) as advance:
            for sources, (rows, targets, sums) in evidence.around(nodes):
                inputs = evidence.of(np.stack([sources[rows], targets]), sums)
                logits = self._reranker(self._own_logits(sources, rows, targets), inputs).numpy()
                best = best_new(self._data, sources, rows, targets, logits, count)
                keys.append((first + rows[best]) * total + targets[best])
                first += len(sources)
                advance(len(sources))
        places, targets = np.divmod(np.unique(np.append(nearest, self._joined(keys))), total)
        pairs = np.stack([nodes[places], targets])
        logits = self._reranker(self.logits(pairs), evidence.of(pairs)).numpy()
        best = best_new(self._data, nodes, places, targets, logits, count)
        return pairs[:, best], torch.from_numpy(logits[best])

    def fit_reranker(self, hidden_links: np.ndarray, seed: int) -> Reranker:
        """Trains a reranker to tell these links from all the other pairs that the graph lacks."""
        data, evidence, total = self._data, self.evidence, self._data.num_nodes
        random = np.random.default_rng(seed)
        wanted = Topology.from_edges(hidden_links, None, total, directed=False).matrix
        sources = some_sources(data, wanted, evidence.paths.reach(3), _MOST_SOURCES, random)
        # The links and the nearest nodes are all taken. Of the others, each stands for many.
        keys = [np.ravel_multi_index(wanted[sources].nonzero(), (len(sources), total))]
        places, targets = self._nearest(sources, _NEAREST)
        keys.append(places * total + targets)
        weights, own_keys, own_weights, first = [np.ones(sum(map(len, keys)))], [], [], 0
        for part, (rows, targets, sums) in evidence.around(sources):
            promise = sums[:, 2] + sums[:, 3] / 30 + 1e-3  # a rough score, which any pair has
            chance = _BY_PATHS * promise / np.bincount(rows, promise)[rows]
            chance = np.minimum(chance + _DRAWN / np.bincount(rows)[rows], 1)
            # Each process makes a lone one's draws, and takes those of its own pairs.
            ends = shares.offsets_of(self._joined([np.array([len(rows)])]))
            kept = random.random(ends[-1])[ends[self._division.rank] :][: len(rows)] < chance
            own_keys.append((first + rows[kept]) * total + targets[kept])
            own_weights.append(1 / chance[kept])
            first += len(part)
        keys.append(self._joined(own_keys))
        weights.append(self._joined(own_weights))
        chosen = sum(map(len, keys))
        places = np.repeat(np.arange(len(sources)), _DRAWN)
        keys.append(places * total + random.integers(self._first_target, total, len(places)))
        weights.append(np.full(len(places), (total - self._first_target) / _DRAWN))

        distinct, origins = np.unique(np.concatenate(keys), return_index=True)
        places, targets = np.divmod(distinct, total)
        pairs = np.stack([sources[places], targets])
        inputs = evidence.of(pairs)
        is_kept = _are_new(data, sources, places, targets)
        is_kept &= (origins < chosen) | ~has_path(inputs).numpy()  # the draws stand for the rest
        is_link = look_up(wanted[sources], places, targets) > 0
        parts = self.logits(pairs), inputs, is_link, np.concatenate(weights, dtype="f")[origins]
        logits, inputs, answers, stands_for = (torch.as_tensor(part)[is_kept] for part in parts)
        fit = partial(Reranker.fitted, logits, inputs, answers, stands_for, seed)
        return self._division.from_first(fit)

    @cached_property
    def evidence(self) -> Evidence:
        """What `fit_reranker` learns from."""
        return Evidence(self._data)

    def logits(self, pairs: np.ndarray) -> Tensor:
        """Returns the network's own logits, without the reranker."""
        ends = torch.from_numpy(pairs)
        return inference.pair_logits(self._network, self._points, ends, self._division).cpu()

    @torch.no_grad()
    def _own_logits(self, sources: np.ndarray, rows: np.ndarray, targets: np.ndarray) -> Tensor:
        """As `logits`, for pairs that only this process gives, from `sources` that all give.

        The sources are few. So their points travel, and a target's owner scores the pair.
        """
        division, points = self._division, self._points
        if division.is_alone:
            return self.logits(np.stack([sources[rows], targets]))
        of_sources = shares.table_rows(division, points, sources)

        def score(ends: Tensor) -> Tensor:
            of_targets = points.index_select(0, division.place(ends[1]))
            places = len(sources) + torch.arange(ends.shape[1], device=ends.device)
            table = torch.cat([of_sources, of_targets])
            return self._network.link_logits(table, torch.stack([ends[0], places])).cpu()

        def answer(targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
            ends = torch.from_numpy(np.stack([rows, targets])).to(points.device)
            step = spill.rows_per_slice(2 * points.shape[1] * shares.thinning(division))
            return torch.cat([*map(score, ends.split(step, 1))]).numpy()

        return torch.from_numpy(shares.ask(division, answer, targets, rows))

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """Returns the parts of all processes as one array, by rank."""
        return self._division.joined(torch.from_numpy(np.concatenate(parts))).numpy()

    @torch.no_grad()
    def _nearest(self, nodes: np.ndarray, count: int, approximate: bool = False) -> np.ndarray:
        """Finds each node's nearest unlinked nodes, as `[2, P]`: places in `nodes`, targets."""
        data, candidates, index = self._data, self._candidates, None
        network, by_distance = self._network, self._network.settings.model != "gil"
        if approximate and not by_distance:
            raise ValueError("GIL scores a link by two distances, so its search must be exact")
        if approximate and len(candidates):
            index = search.reported_index(candidates, network.curvature)
        # Enough candidates even if all of a node's links are among them; rounded up to form groups.
        enough = data.topology.either_way().degrees[nodes].astype(np.int64) + 1 + count
        most = data.num_nodes - self._first_target
        widths = np.minimum(2 ** np.ceil(np.log2(enough)), most).astype(np.int64)
        found = [np.empty((2, 0), np.int64)]
        with search.progress(len(nodes), not approximate, by_distance) as advance:
            for width in map(int, np.unique(widths)):
                group = torch.from_numpy(np.flatnonzero(widths == width))
                height = spill.rows_per_slice(width * self._division.count)
                height = height if approximate else min(height, search.NODES_AT_ONCE)
                for places in map(Tensor.numpy, group.split(height)):
                    sources = nodes[places]
                    targets = self._best_targets(sources, width, index)
                    new = _are_new(self._data, sources, np.arange(len(places))[:, None], targets)
                    rows, columns = np.nonzero(new & (new.cumsum(1) <= count))
                    found.append(np.stack([places[rows], targets[rows, columns]]))
                    advance(len(places))
        both = np.concatenate(found, 1)
        return both[:, np.argsort(both[0], kind="stable")]

    def _best_targets(self, sources: np.ndarray, count: int, index: Index | None) -> np.ndarray:
        """`[S, count]`: the nodes that score highest with each source, linked or not, in order."""
        division, candidates = self._division, self._candidates
        points = shares.table_rows(division, self._points, sources)
        own = min(count, len(candidates))
        if not own:
            places, distances = points[:, :0].long(), points[:, :0]
        elif index is not None and count <= _MOST_FROM_AN_INDEX:
            places, distances = index.search(points, own)
        else:
            places, distances = self._network.likeliest_links(candidates, points, own)
        targets = division.rank + division.count * (places + division.size(self._first_target))
        if not division.is_alone:
            targets, distances = (division.joined(each.T).T for each in (targets, distances))
            targets = targets.gather(1, distances.argsort(dim=1, stable=True)[:, :count])
        return targets.cpu().numpy()


def best_new(
    data: Dataset,
    sources: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    scores: np.ndarray,
    count: int,
) -> np.ndarray:
    """Which pairs are each source's `count` best new links, best first. `rows` must ascend."""
    scores = np.where(_are_new(data, sources, rows, targets), scores, -np.inf)
    offsets, best = np.searchsorted(rows, np.arange(len(sources) + 1)), [rows[:0]]
    for first, end in pairwise(offsets):
        own = -scores[first:end]
        top = np.argpartition(own, count)[:count] if count < len(own) else np.arange(len(own))
        best.append(first + top[np.argsort(own[top], kind="stable")])
    chosen = np.concatenate(best)
    return chosen[scores[chosen] > -np.inf]


def some_sources(
    data: Dataset, links: sparse.csr_array, work: np.ndarray, most: int, random: np.random.Generator
) -> np.ndarray:
    """Samples up to `most` of the nodes that have one of these links, or of such users."""
    sources = random.permutation(np.flatnonzero(np.diff(links.indptr)[: data.users]))[:most]
    affordable = int(np.searchsorted(np.cumsum(work[sources], dtype=float), _MOST_JOINED))
    return sources[: max(affordable, _LEAST_SOURCES)]


def _are_new(
    data: Dataset, sources: np.ndarray, rows: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    is_linked = look_up(data.topology.either_way().rows(sources), rows, targets) != 0
    return ~is_linked & (targets != sources[rows]) & (targets >= (data.users or 0))
