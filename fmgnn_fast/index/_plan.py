"""How an index searches: which finders it builds, and the effort that gives the wanted recall."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fmgnn_fast.index._cells import USUAL_COUNT, Cells, draw_pivots, shuffled_rows
from fmgnn_fast.index._graph import Graph
from fmgnn_fast.index._records import Records
from fmgnn_fast.index._space import Space
from fmgnn_fast.ops._knn import Neighbors

Finders = Sequence[Graph | Cells]  # with none, the search is exact

_SAMPLE = 500  # of the points, on which the recall is measured
_BEAMS = [round(16 * 2 ** (step / 3)) for step in range(19)]  # from 16 to 1,024
_STALLED = 0.9  # the share of its misses that a stalled walk keeps with four times the beam
_BEAM_TO_FIND_ITSELF = 32
_MOST_GRAPHS = 4
# A beam costs as much as a scan of so many points for each of its places. A usual one is narrow.
_POINTS_FOR_A_PLACE, _NARROW_BEAM = 150, 64
_SMALL_SHARE = 0.02  # of the points. If cells need to scan no more, a graph has little to gain
_LARGE_SHARE = 0.1  # the exact search of many queries measures all points in the time of this scan


class Plan(NamedTuple):
    finders: Finders
    effort: int
    recall: float


def search(
    space: Space, points: Tensor, finders: Finders, effort: int, queries: Tensor, count: int
) -> Neighbors:
    """Merges what the finders find for `[Q, F, d]`, by exact distance and then by row."""
    if not (count and len(x := queries.detach())):
        rows = queries.new_zeros(len(queries), count, dtype=torch.int64)
        return Neighbors(rows, rows.to(queries.dtype))
    found = [finder.find(x, count, effort) for finder in finders]
    rows = torch.cat(found or [space.nearest(x, points, count)], 1).sort().values
    is_void = rows < 0
    is_void[:, 1:] |= rows[:, 1:] == rows[:, :-1]
    if (is_short := (~is_void).sum(1) < count).any():  # these ask for more than they can reach
        rows[is_short, :count] = space.nearest(x[is_short], points, count).sort().values
        is_void[is_short] = torch.arange(rows.shape[1], device="cpu") >= count
    distances = space.distances(queries, points, rows.clamp_min(0)).masked_fill(is_void, math.inf)
    distances, order = distances.sort(stable=True)
    return Neighbors(rows.gather(1, order[:, :count]), distances[:, :count])


class Judge:
    """Measures recall against the exact search. A query's first `given` hits do not count."""

    def __init__(
        self, space: Space, points: Tensor, queries: Tensor, count: int, given: int = 0
    ) -> None:
        self._space, self._points, self.queries = space, points, queries
        self._count, self._given = count, given
        self.has_stalled = False  # whether a wider beam was of no use in the last `least_effort`
        if self._is_needed:
            exact = space.distances(queries, points, space.nearest(queries, points, count))
            self._reach = exact.amax(1, keepdim=True) * (1 + 1e-6)  # a tie is as good

    @classmethod
    def of_sample(cls, space: Space, points: Tensor) -> "Judge":
        queries = points[shuffled_rows(len(points), seed=1)[:_SAMPLE]]
        return cls(space, points, queries, min(USUAL_COUNT, len(points)), given=1)

    @property
    def _is_needed(self) -> bool:
        return self._count > self._given and len(self.queries) > 0

    def recall(self, finders: Finders, effort: int) -> float:
        if not self._is_needed:
            return 1.0
        found = search(self._space, self._points, finders, effort, self.queries, self._count)
        hits = ((found.distances <= self._reach).sum(1) - self._given).clamp_min(0)
        # Points whose neighbours are all copies of them must not hide what the others miss.
        of_others = hits[self._reach[:, 0] > 0] if self._given else hits
        least = min(int(some.sum()) / len(some) for some in (hits, of_others) if len(some))
        return least / (self._count - self._given)

    def least_effort(self, finders: Finders, efforts: Iterable[int], wanted: float) -> Plan | None:
        misses: list[float] = []
        for effort in efforts:
            if (recall := self.recall(finders, effort)) >= wanted:
                return Plan(finders, effort, recall)
            misses.append(1 - recall)
            can_stall = isinstance(finders[0], Graph) and len(misses) > 6
            self.has_stalled = can_stall and misses[-1] > _STALLED * misses[-7]
            if self.has_stalled:
                break
        return None


def build(records: Records, points: Tensor, wanted: float) -> Plan:
    """Builds a graph, unless cells are cheaper. Where neither gains, the search stays exact."""
    if not len(points):
        return Plan([Graph(records)], _BEAMS[0], 1.0)
    judge = Judge.of_sample(records.space, points)
    cells = Cells(records, draw_pivots(points))
    numbers = cells.assign(points)
    cells.insert(points, torch.arange(len(points), device="cpu"), numbers)

    def by_cells(most_points: float) -> Plan | None:
        return judge.least_effort([cells], cells.efforts(judge.queries, most_points), wanted)

    if plan := by_cells(min(_SMALL_SHARE * len(points), _POINTS_FOR_A_PLACE * _BEAMS[0])):
        return plan
    plan = _by_graphs(records, points, numbers, judge, wanted)
    beams = plan.effort * len(plan.finders) if plan else math.inf
    if plan and beams <= _NARROW_BEAM:
        return plan
    cost = _POINTS_FOR_A_PLACE * beams
    if cheaper := by_cells(min(_LARGE_SHARE * len(points), cost)):
        return cheaper
    return plan if plan and cost < len(points) else Plan([], 1, 1.0)


def retuned(
    space: Space, points: Tensor, finders: Finders, effort: int, wanted: float
) -> Plan | None:
    """The plan for finders that have grown, unless they now need more than twice the effort."""
    judge, finder = Judge.of_sample(space, points), finders[0]
    efforts = _BEAMS if isinstance(finder, Graph) else finder.efforts(judge.queries)
    return judge.least_effort(finders, (e for e in efforts if e <= 2 * effort), wanted)


def _by_graphs(
    records: Records, points: Tensor, cells: Tensor, judge: Judge, wanted: float
) -> Plan | None:
    """Builds a graph of all points and, while the recall stalls, one of those that it loses.

    Those are mostly children of hubs. Without their parents they link to each other.
    """
    graphs: list[Graph] = []
    x, rows = points, torch.arange(len(points), device="cpu")
    while len(rows):
        graphs.append(graph := Graph(records))
        graph.insert(x, rows, cells[rows])
        plan = judge.least_effort(graphs, _BEAMS, wanted)
        if plan or not judge.has_stalled or len(graphs) == _MOST_GRAPHS:
            return plan
        found = graph.find(x, 1, _BEAM_TO_FIND_ITSELF)[:, 0]
        lost = (found != rows).nonzero()[:, 0]
        lost = lost[(points[found[lost]] != x[lost]).flatten(1).any(1)]  # an equal point will do
        x, rows = x[lost], rows[lost]
    return None
