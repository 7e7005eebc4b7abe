"""Rows that travel to other processes, and answers that come back along the same way."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmgnn_fast.app.processes.collectives import all_to_all


def arrivals_for(counts: list[int]) -> list[int]:
    """Tells each process how many rows it gets from this one, and learns the same from each."""
    ones = [1] * len(counts)
    return all_to_all(torch.tensor(counts), ones, ones).tolist()


class Route:
    """The way on which row i goes to process `owners[i]`. All processes make one together.

    Attributes:
        arrivals: how many rows come from each process.
    """

    def __init__(self, owners: Tensor, processes: int) -> None:
        self._is_alone, self.arrivals = processes == 1, [len(owners)]
        if not self._is_alone:
            self._order = owners.argsort(stable=True)
            self._counts = torch.bincount(owners, minlength=processes).tolist()
            self.arrivals = arrivals_for(self._counts)

    def send(self, values: Tensor) -> Tensor:
        """Returns the rows that arrive: by sender, and each sender's in their order."""
        if self._is_alone:
            return values
        return all_to_all(values[self._order.to(values.device)], self._counts, self.arrivals)

    def reply(self, values: Tensor) -> Tensor:
        """Takes an answer for each row that arrived, and returns one for each that was sent.

        It is differentiable. If one process runs backward through it, all must.
        """
        return values if self._is_alone else _Reply.apply(values, self)

    def _send_back(self, values: Tensor) -> Tensor:
        by_owner = all_to_all(values, self.arrivals, self._counts)
        answers = torch.empty_like(by_owner)
        answers[self._order.to(values.device)] = by_owner
        return answers


class _Reply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, route: Route) -> Tensor:
        ctx.route = route
        return route._send_back(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.route.send(gradient), None


class Lookup:
    """Some rows of any table of one division. Their numbers travel once, and without repeats.

    Attributes:
        places: the rows of this process's shard that the processes have asked for.
    """

    def __init__(self, places: Tensor, route: Route, spread: Tensor | None) -> None:
        self.places, self._route, self._spread = places, route, spread

    def answer(self, values: Tensor) -> Tensor:
        """Takes a row for each of `places`, and returns one for each row that was asked for."""
        distinct = self._route.reply(values)
        if self._spread is None:
            return distinct
        spread = self._spread.to(values.device)
        # Unlike that of an index, the gradient of an embedding is summed in a repeatable order.
        return F.embedding(spread, distinct) if distinct.dim() == 2 else distinct[spread]

    def fetch(self, shard: Tensor) -> Tensor:
        """Returns the table's rows. A shard `[n, d]` gets a sparse gradient.

        That is the sum over all processes. It is not coalesced, as several may ask for one row.
        """
        places = self.places.to(shard.device)
        is_trained = shard.requires_grad and shard.dim() == 2
        return self.answer(F.embedding(places, shard, sparse=True) if is_trained else shard[places])
