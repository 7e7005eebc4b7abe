"""New nodes in a hierarchy whose other nodes have their points."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.embed.closure import Closure
from fmgnn_fast.app.embed.coordinates import side_by_side
from fmgnn_fast.app.embed.draws import Draws, tables_on, to_tensor
from fmgnn_fast.app.embed.growth.rivals import Rivals
from fmgnn_fast.app.embed.growth.start import typical
from fmgnn_fast.app.embed.growth.witnesses import Witnesses
from fmgnn_fast.app.embed.hierarchy import Hierarchy, scales_and_rates
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.subtrees import Subtrees, polar
from fmgnn_fast.app.embed.task import Factors, Scores

# These were tuned on WordNet's mammals and nouns, with new leaves and with new inner nodes.
_VISITS, _LEAST_EPOCHS, _MOST_EPOCHS = 3e5, 15, 150  # the visits are to all new nodes together
_EPOCHS_OF_ALL, _STEP_OF_ALL = 0.25, 0.3  # beside those of a run from nothing
_EPOCHS_TO_REFINE, _STEP_TO_REFINE, _RATE_TO_REFINE = 0.05, 0.3, 0.7  # likewise
_STEPS_TO_REFINE, _LEAST_ROWS = 80, 16  # those epochs are cut into steps of at least so many rows
_LEEWAY = 3.0  # a new node may begin so much farther from its descendants than the origin lies
_LEAST_SPREAD, _JITTER = 1e-6, 0.1
_MOST_ROWS = 2**19  # of a batch
_MOST_COMPARED = 2**29  # for each score, which would otherwise take longer than the steps


class GrownHierarchy(Hierarchy):
    """A `Hierarchy` whose descent begins at given points, and keeps their curvatures."""

    def __init__(
        self,
        links: np.ndarray,
        is_new: np.ndarray,
        name_of: Callable[[int], str],
        seed: int,
    ) -> None:
        super().__init__(links, len(is_new), name_of, seed)
        self._is_new = is_new[self.closure.nodes]
        self._witnesses: Witnesses | None = None
        self._rivals: Rivals | None = None
        self._of_all = self._batches, self.steps_per_epoch
        self._full_epochs = self.default_epochs

    def go_on_from(self, factors: Factors, space: Space, moves_all: bool) -> None:
        self._factors, self._moves_all, self._refines = factors, moves_all, False
        self._batches, self.steps_per_epoch = self._of_all
        self.default_epochs = math.ceil(_EPOCHS_OF_ALL * self._full_epochs)
        if not moves_all and (count := self._is_new.sum()):
            self.steps_per_epoch = -(-int(count) // _MOST_ROWS)
            self._batches = self._batches.only(np.flatnonzero(self._is_new), self.steps_per_epoch)
            self.default_epochs = int(np.clip(_VISITS / count, _LEAST_EPOCHS, _MOST_EPOCHS))
        # The loss depends on the scale, so a single curved factor, which was saved at |k| = 1, is
        # stretched back to that of its training. The factors of a product were saved at theirs.
        self._scales, self._rates = scales_and_rates(space)
        self._stretch = self._scales[0] if len(space) == 1 and not space.is_flat else 1.0
        for f, (_, k) in enumerate(factors):
            self._scales[f] = self._stretch / math.sqrt(abs(k)) if k else self._scales[f]

    def refine(self, factors: Factors, space: Space) -> None:
        """Makes the next descent move the new nodes on from these points, against `Rivals`."""
        self.go_on_from(factors, space, moves_all=False)
        self._refines, self.default_epochs = True, math.ceil(_EPOCHS_TO_REFINE * self._full_epochs)
        parts = min(_STEPS_TO_REFINE / self.default_epochs, len(self._anchors) / _LEAST_ROWS)
        self.steps_per_epoch = math.ceil(parts)

    def given(self, device: torch.device) -> tuple[Tensor, Tensor]:
        x = side_by_side([x[self.closure.nodes] * self._stretch for x, _ in self._factors])
        k = x.new_tensor([k / self._stretch**2 for _, k in self._factors])
        return to_tensor(x, device), to_tensor(k, device)

    def start(self, space: Space, random: np.random.Generator, device: torch.device) -> Subtrees:
        closure = self.closure
        moves = self._is_new | self._moves_all
        forest, rows = (closure, slice(None)) if self._moves_all else _forest_of(closure, moves)
        (given, k), starts, units = self.given(torch.device("cpu")), [], []
        self._witnesses = self._rivals = None
        if self._refines:
            parts = self.steps_per_epoch
            self._rivals = Rivals(closure, self._anchors, self._is_new, parts, device)
        elif not self._moves_all:
            links = closure.number[self._links]
            witnesses = Witnesses(closure, links, self._is_new, self._batches, given, k, random)
            self._witnesses = tables_on(device, witnesses) if witnesses.count else None
        self._batches = self._batches.on(device)
        step = _STEP_OF_ALL if self._moves_all else _STEP_TO_REFINE if self._refines else 1.0
        for f, (sign, dim) in enumerate(space):
            is_known = ~self._is_new | self._moves_all
            layout = _Layout(closure, given[:, f, :dim], self._scales[f], sign, is_known)
            if self._refines:
                layout.spread_by_radius(rows)
            elif not self._moves_all:
                layout.guess_the_rest(random)
            tables = layout.directions, layout.radii, step * layout.spread[:, None]
            directions, radii, unit = (to_tensor(table[rows], device) for table in tables)
            starts.append((directions, radii))
            units.append(unit)
        rates = [rate * (_RATE_TO_REFINE if self._refines else step) for rate in self._rates]
        arguments = forest, space, starts, self._scales, rates, 0.0, units
        if self._moves_all:
            return Subtrees(*arguments)
        return _AmongFixed(to_tensor(given, device), to_tensor(rows, device), *arguments)

    def _loss(self, x: Tensor, k: Tensor, draws: Draws, space: Space) -> Tensor:
        if self._rivals:
            return self._rivals.loss(x, k, self._batches, draws)
        loss = super()._loss(x, k, draws, space)
        return loss + self._witnesses.loss(x, k, draws) if self._witnesses else loss

    def score(self, x: Tensor, k: Tensor) -> Scores:
        scores = self._scores_of(x, k, self._anchors, _MOST_COMPARED)
        if len(new := self._anchors[self._is_new[self._anchors]]):
            apart = self._scores_of(x, k, new, _MOST_COMPARED)
            scores |= {f"new.{name}": value for name, value in apart.items()}
        return scores

    def finish(self, factors: Factors) -> Factors:
        pairs = zip(factors, self._factors, strict=True)
        return [(x[self.closure.number] / self._stretch, k) for (x, _), (_, k) in pairs]


class _AmongFixed(Subtrees):
    """The new nodes' subtrees, as some `rows` of points that otherwise stay."""

    def __init__(self, fixed: Tensor, rows: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fixed, self._rows = fixed, rows

    def product(self) -> tuple[Tensor, Tensor]:
        self._own, k = super().product()
        return self._fixed.detach().index_copy_(0, self._rows, self._own), k

    def backward(self, loss: Tensor, x: Tensor, k: Tensor) -> None:
        super().backward(loss, self._own, k)


def _forest_of(closure: Closure, is_member: np.ndarray) -> tuple[Closure, np.ndarray]:
    """Returns the spanning forest's links among some nodes, and their rows in its own preorder."""
    members, number = np.flatnonzero(is_member), np.cumsum(is_member) - 1
    children = np.flatnonzero(is_member & (closure.parent >= 0) & is_member[closure.parent])
    forest = Closure(number[np.stack([children, closure.parent[children]])], len(members), str)
    return forest, members[forest.nodes]


class _Layout:
    """One factor's points as `directions [N, d]` and `radii [N]`, of which some are known.

    `spread [N]` is how far a direction may be expected to lie from its parent's. That is as far as
    for the known nodes whose parents have about as many descendants.
    """

    def __init__(
        self, closure: Closure, x: Tensor, scale: float, sign: int, is_known: np.ndarray
    ) -> None:
        self._closure, self._is_known, self._sign = closure, is_known, sign
        self.directions, self.radii = (part.numpy() for part in polar(x, scale, sign))
        parent, self.spread = closure.parent, np.ones(closure.count)
        if len(known := np.flatnonzero(is_known & (parent >= 0) & is_known[parent])):
            offsets = self.directions[known] - self.directions[parent[known]]
            sizes = closure.size[parent[known]], closure.size[parent[parent >= 0]]
            found = typical(np.linalg.norm(offsets, axis=1), *sizes)
            self.spread[parent >= 0] = found.clip(_LEAST_SPREAD)

    def guess_the_rest(self, random: np.random.Generator) -> None:
        """A node lies as far out as known ones of its size, near its descendants or its parent."""
        closure, is_known = self._closure, self._is_known
        new = np.flatnonzero(~is_known)
        self.radii[new] = typical(self.radii[is_known], closure.size[is_known], closure.size[new])
        # For now, a new node's direction is only its offset.
        self.directions[new] = _normalized(random.standard_normal(self.directions[new].shape))
        before = np.append(0, np.cumsum(is_known))
        below = before[closure.end[new]] - before[new]
        self._lead(new[below > 0], below[below > 0])
        if len(others := new[below == 0]):
            self._follow(others)

    def spread_by_radius(self, nodes: np.ndarray | slice) -> None:
        """In a ball, gives nodes the angle within which they are nearer than the origin is."""
        if self._sign < 0:
            self.spread[nodes] = 2 * np.exp(-self.radii[nodes] / 2)

    def _lead(self, nodes: np.ndarray, below: np.ndarray) -> None:
        """Places nodes above their known descendants, of which each has `below`."""
        known = self.directions * self._is_known[:, None]
        before = np.vstack([np.zeros_like(known[:1]), known.cumsum(0)])
        means = (before[self._closure.end[nodes]] - before[nodes]) / below[:, None]
        if self._sign < 0:
            # A far point, an angle θ away, is as near to the radius -2 log(θ/2) as to the origin.
            angles = np.sqrt((2 - 2 * np.linalg.norm(means, axis=1)).clip(_LEAST_SPREAD**2))
            self.radii[nodes] = np.minimum(self.radii[nodes], _LEEWAY - 2 * np.log(angles / 2))
        self.spread_by_radius(nodes)
        offsets = _JITTER * self.spread[nodes, None] * self.directions[nodes]
        self.directions[nodes] = _normalized(means + offsets)

    def _follow(self, nodes: np.ndarray) -> None:
        """Places whole subtrees, whose offsets add up from the direction above each."""
        closure = self._closure
        self.directions[nodes] *= self.spread[nodes, None]
        forest, rows = _forest_of(closure, np.bincount(nodes, minlength=closure.count) > 0)
        tops = rows[(forest.parent < 0) & (closure.parent[rows] >= 0)]
        self.directions[tops] += self.directions[closure.parent[tops]]
        sums = [forest.sum_with_ancestors(column) for column in self.directions[rows].T]
        self.directions[rows] = _normalized(np.stack(sums, 1))


def _normalized(vectors: np.ndarray) -> np.ndarray:
    """On a line, an offset can cancel a direction, and then any will do."""
    vectors = np.where(vectors.any(1, keepdims=True), vectors, 1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
