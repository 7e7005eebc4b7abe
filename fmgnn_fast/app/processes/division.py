"""Tables whose rows are divided among the processes.

Row r lies in process `r % count`, at place `r // count` of its *shard*. The shards are thus even in
work too where the busy rows come first, and the first n rows are the start of every shard.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fmgnn_fast.app.processes import collectives, ranks
from fmgnn_fast.app.processes.routes import Lookup, Route, arrivals_for
from fmgnn_fast.app.processes.sliced import Sliced, spans

T = TypeVar("T")
Rows = TypeVar("Rows", int, Tensor, np.ndarray)


@dataclass(frozen=True)
class Division:
    """This process's part in the tables that `count` processes divide.

    The methods from `look_up` on are collective: all processes call them, in one order. For `ALONE`
    none of them copies or sends anything, even in a process that `torchrun` started.
    """

    rank: int
    count: int

    @classmethod
    def among_all(cls) -> Self:
        """Returns the division among the processes that have joined."""
        return cls(ranks.rank(), ranks.count())

    @property
    def is_alone(self) -> bool:
        return self.count == 1

    @property
    def own(self) -> slice:
        """The rows of this process's shard, in a whole table."""
        return slice(self.rank, None, self.count)

    def own_from(self, first: int) -> slice:
        """As `own`, in a part of the table that begins with the row `first`."""
        return slice((self.rank - first) % self.count, None, self.count)

    def size(self, total: int) -> int:
        """Returns how many of the first `total` rows this process has."""
        return len(range(total)[self.own])

    def rows(self, total: int) -> Tensor:
        """Returns the numbers of those rows."""
        return self.row(torch.arange(self.size(total)))

    def row(self, places: Rows) -> Rows:
        """Returns the rows that lie at these places of this process's shard."""
        return self.rank + self.count * places

    def owner(self, rows: Rows) -> Rows:
        return rows % self.count

    def place(self, rows: Rows) -> Rows:
        return rows // self.count

    def look_up(self, rows: Tensor, are_distinct: bool = False) -> Lookup:
        """Asks the owners for these rows, which may have any shape, repeat, or be none.

        A flat list of rows that `are_distinct` saves a sort, and a copy of each answer.
        """
        if self.is_alone:
            return Lookup(rows, self.route(rows.reshape(-1)), None)
        distinct, spread = (rows, None) if are_distinct else rows.unique(return_inverse=True)
        route = self.route(self.owner(distinct))
        return Lookup(route.send(self.place(distinct)), route, spread)

    def fetch(self, shard: Tensor, rows: Tensor) -> Tensor:
        """Returns `table[rows]`, as `Lookup.fetch` does."""
        return self.look_up(rows).fetch(shard)

    def route(self, owners: Tensor) -> Route:
        return Route(owners, self.count)

    def exchange(self, values: Tensor, counts: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Sends the next `counts[p]` rows to process p.

        Returns:
            The rows that arrive, by sender, and how many each has sent.
        """
        if self.is_alone:
            return values, [*counts]
        arrivals = arrivals_for([*counts])
        return collectives.all_to_all(values, counts, arrivals), arrivals

    def joined(self, values: Tensor) -> Tensor:
        """Returns the rows of all processes, by rank."""
        if self.is_alone:
            return values
        return self.exchange(torch.cat([values] * self.count), [len(values)] * self.count)[0]

    def joined_in_first(self, values: Tensor) -> Tensor:
        """As `joined`, but the other processes get no rows."""
        return self.exchange(values, [len(values)] + [0] * (self.count - 1))[0]

    def total(self, values: Tensor, op: str = "sum") -> Tensor:
        """Replaces the values by their `sum`, `min` or `max` over the processes."""
        if not self.is_alone:
            collectives.reduce(values, op)
        return values

    def each(self, call: Callable[[], T]) -> T:
        """Returns this process's result of `call`. If it fails in any, all raise the first error.

        `call` itself must not be collective, unless its errors come after its last collective.
        """
        if self.is_alone:
            return call()
        errors: list[Any] = [None] * self.count
        try:
            result = call()
        except Exception as error:
            dist.all_gather_object(errors, error, collectives.host_group())
            if not any(errors[: self.rank]):
                raise
        else:
            dist.all_gather_object(errors, None, collectives.host_group())
        if any(errors):
            raise next(filter(None, errors))
        return result

    def from_first(self, call: Callable[[], T]) -> T:
        """Calls `call` in the first process, and returns its result or raises its error in all."""
        return call() if self.is_alone else ranks.from_first(call)

    def check_same(self, name: str, describe: Callable[[], object]) -> None:
        """Refuses an input that the processes describe differently, as they would mix it up."""
        if self.is_alone:
            return
        own = describe()
        differs = own != self.from_first(lambda: own)
        if other := int(self.total(torch.tensor(self.rank * differs), "max")):
            raise ValueError(
                f"process {other} was given other {name} than process 0: each must get the same, "
                "and takes its own share"
            )

    def watching(self) -> AbstractContextManager[None]:
        """A context in which the death of another process ends this one, with an error."""
        return nullcontext() if self.is_alone else ranks.watching()

    def sliced(self, shard: Tensor) -> Tensor | Sliced:
        """Returns the whole table, for a folder. The shard must not change until it is written."""
        if self.is_alone:
            return shard
        shape = int(self.total(torch.tensor(len(shard)))), *shard.shape[1:]
        return Sliced(shape, shard.dtype, self._slices(shard.detach(), shape))

    def _slices(self, shard: Tensor, shape: tuple[int, ...]) -> Iterator[Tensor]:
        for first, end in spans(shape, shard.dtype):
            by_owner = self.joined_in_first(shard[self.size(first) : self.size(end)].cpu())
            rows = torch.empty_like(by_owner)
            if self.rank == 0:
                rows[self._by_owner(first, end)] = by_owner
            yield rows

    def shard_of(self, table: Sliced) -> Tensor:
        """Undoes `sliced`, for a table whose slices are its `spans`. The shard is on the CPU."""
        shard = torch.empty(self.size(table.shape[0]), *table.shape[1:], dtype=table.dtype)
        for (first, end), rows in zip(spans(table.shape, table.dtype), table.slices, strict=True):
            owners = self.owner(torch.arange(first, first + len(rows)))
            shard[self.size(first) : self.size(end)] = self.route(owners).send(rows)
        return shard

    def _by_owner(self, first: int, end: int) -> Tensor:
        return self.owner(torch.arange(first, end)).argsort(stable=True)


ALONE = Division(0, 1)
