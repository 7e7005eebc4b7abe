"""A link's score from the network's logit and from the short paths between its ends.

Distances find a node's region of the graph, but shared neighbours know better who is next there.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from fmgnn_fast.app.data import shares
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.data.paths import Paths
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.train.randomness import DrawingFrom

# A path's inner node weighs its degree to each of these powers. Over two steps, 0 counts the shared
# neighbours, and -1 gives resource allocation (Zhou, Lü and Zhang 2009).
_POWERS = (0.0, -0.5, -1.0)
_USUAL_DEGREE = 100  # a path through such nodes counts as 1 in the logarithm of its sum
_INPUTS, _HIDDEN, _ROWS_IN_CACHE = 11, 32, 2**14
_BATCH, _LEAST_STEPS, _MOST_STEPS, _LR = 4096, 100, 1000, 0.03
_PRIOR = 1.0  # the weight decay, times the number of links
_LEAST_RAW_BOOST = -4  # a boost of 0.02
_SOFTENING = 2  # divides the logits, or float32 would round the best links' scores to 1


class Joined(NamedTuple):
    """This process's part of the pairs that a path of two or three steps joins to some sources.

    A source's pairs all lie in one process, and earlier sources in those of lower rank.
    """

    rows: np.ndarray  # each pair's place among the sources, in ascending order
    targets: np.ndarray
    sums: np.ndarray  # [P, 6]: for each power, over two steps and over three


class Evidence:
    """What a graph's paths say of a pair. It is the same in both directions."""

    def __init__(self, data: Dataset, avoids_hubs: bool = True) -> None:
        self.paths = Paths.around_hubs(data) if avoids_hubs else Paths(data.topology)
        self._degrees, self._is_bipartite = np.maximum(self.paths.degrees, 1), bool(data.users)
        self._division, relative = data.division, self._degrees / _USUAL_DEGREE
        self._weights = np.stack([relative ** np.float32(power) for power in _POWERS])

    def around(self, sources: np.ndarray) -> Iterator[tuple[np.ndarray, Joined]]:
        """Yields a slice of the sources at a time, with the pairs that short paths join to them."""
        rank, count = self._division.rank, self._division.count
        work = _INPUTS * shares.thinning(self._division) * self.paths.reach(3)[sources]
        parts = spill.split_by_work(sources, work)
        turns = [parts[first : first + count] for first in range(0, len(parts), count)]
        own = (by_rank[rank] if rank < len(by_rank) else sources[:0] for by_rank in turns)
        found = self.paths.of_two_and_three_steps(own, self._weights)
        for by_rank, sums in zip(turns, found, strict=True):
            places = sum(map(len, by_rank[:rank])) + np.arange(sums[0].shape[0])
            rows, targets = np.repeat(places, np.diff(sums[0].indptr)), sums[0].indices
            values = np.stack([each.data for each in sums], 1).view(np.float32)
            yield np.concatenate(by_rank), Joined(rows, targets.astype(np.int64), values)

    def of(self, pairs: np.ndarray, sums: np.ndarray | None = None) -> Tensor:
        """`[P, 10]`: logarithms of the sums and degrees, and shared neighbours over each degree."""
        if sums is None:
            pairs, (powers, nodes) = np.sort(pairs, 0), self._weights.shape
            weights = (np.broadcast_to(self._weights[:, None], (powers, n, nodes)) for n in (1, 2))
            sums = np.stack([self.paths.between(pairs, each) for each in weights], 2)
            sums = sums.reshape(-1, 2 * len(_POWERS))
        first, second = self._degrees[pairs]  # a user comes before an item
        if not self._is_bipartite:
            first, second = np.minimum(first, second), np.maximum(first, second)
        degrees = np.stack([first, second], 1)
        parts = np.log1p(sums), np.log(degrees), sums[:, :1] / degrees
        return torch.from_numpy(np.concatenate(parts, 1))


class Reranker(torch.nn.Module):
    """`slope · logit + offset + boost`. The slope is positive, and so is a path's boost.

    A node's best links are thus among its nearest nodes and those that a path joins to it.
    """

    mean: Tensor
    spread: Tensor
    avoids_hubs: Tensor  # 0 if it has learned from the paths through hubs too

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = torch.nn.Linear(_INPUTS, _HIDDEN), torch.nn.Linear(_HIDDEN, 1)
        self.log_slope, self.offset = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))
        self.register_buffer("mean", torch.zeros(_INPUTS))
        self.register_buffer("spread", torch.ones(_INPUTS))
        self.register_buffer("avoids_hubs", torch.ones(()))

    @classmethod
    def fitted(
        cls, logits: Tensor, evidence: Tensor, is_link: Tensor, weights: Tensor, seed: int
    ) -> "Reranker":
        """Fits a logistic regression to a sample of pairs, of which each stands for `weights`."""
        with DrawingFrom(generator := Generator().manual_seed(seed)):
            self, inputs = cls().float(), _side_by_side(logits, evidence)
        self.mean, self.spread = inputs.mean(0), inputs.std(0).clamp_min(1e-3)
        links, answers = int(is_link.sum()), is_link.float()
        is_boosted = is_link & has_path(evidence)
        # With these odds taken out, a logit of 0 still separates as many links from as many others.
        odds = (links / weights[~is_link].sum()).log()
        decayed = [self.hidden.weight, self.out.weight]
        others = [self.hidden.bias, self.out.bias, self.log_slope, self.offset]
        optimizer = torch.optim.Adam(others, _LR, fused=True)
        optimizer.add_param_group({"params": decayed, "weight_decay": _PRIOR / links})
        steps = min(max(links // 2, _LEAST_STEPS), _MOST_STEPS)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            rows = torch.randint(len(inputs), [min(_BATCH, len(inputs))], generator=generator)
            guesses, raw_boosts = self._logits(inputs[rows])
            loss = F.binary_cross_entropy_with_logits(guesses + odds, answers[rows], weights[rows])
            # Where most paths mean nothing, the first steps can push all boosts so far down that
            # softplus passes no gradient again. This keeps those of the links within its reach.
            loss = loss + (F.relu(_LEAST_RAW_BOOST - raw_boosts) * is_boosted[rows]).mean()
            (loss * len(inputs) / links).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return self.requires_grad_(False)

    def evidence(self, data: Dataset) -> Evidence:
        """Returns the graph's evidence, with or without paths through hubs, as in training."""
        return Evidence(data, bool(self.avoids_hubs))

    @torch.no_grad()
    def forward(self, logits: Tensor, evidence: Tensor) -> Tensor:
        slices = _side_by_side(logits, evidence).split(_ROWS_IN_CACHE)
        return torch.cat([self._logits(part)[0] for part in slices]) / _SOFTENING

    def _logits(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits, and the boosts as they are before softplus."""
        scaled = (inputs - self.mean) / self.spread
        raw = self.out(self.hidden(scaled).relu())[:, 0]
        boost = F.softplus(raw) * has_path(inputs[:, 1:])
        return self.log_slope.exp() * scaled[:, 0] + self.offset + boost, raw


def has_path(evidence: Tensor) -> Tensor:
    return evidence[:, 0] + evidence[:, 1] > 0


def _side_by_side(logits: Tensor, evidence: Tensor) -> Tensor:
    return torch.cat([logits.float().cpu()[:, None], evidence], 1)
