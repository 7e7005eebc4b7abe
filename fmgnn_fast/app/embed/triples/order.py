"""The order in which training takes the queries, with no table as long as they are."""

import math

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.embed.draws import to_tensor

_LONGEST_TABLE = 2**20
_GOLDEN = (math.sqrt(5) - 1) / 2


class Order:
    """An endless run of epochs, each of which holds every number below `count` once.

    An epoch applies one permutation twice, with a shift by its own number in between.
    """

    def __init__(self, count: int, random: np.random.Generator, device: torch.device) -> None:
        self._count = count
        self._table = to_tensor(random.permutation(min(count, _LONGEST_TABLE)), device)
        largest = min(int(_GOLDEN * count), torch.iinfo(torch.long).max // count)
        self._stride = next((n for n in range(largest, 0, -1) if math.gcd(n, count) == 1), 1)

    def at(self, positions: Tensor) -> Tensor:
        count = self._count
        return self._permuted((self._permuted(positions % count) + positions // count) % count)

    def _permuted(self, numbers: Tensor) -> Tensor:
        """Past its length, the table shuffles each whole block, and a stride scatters those."""
        if (block := len(self._table)) == self._count:
            return self._table[numbers]
        inside = numbers % block
        is_in_block = numbers < self._count // block * block
        shuffled = torch.where(is_in_block, numbers - inside + self._table[inside], numbers)
        return shuffled * self._stride % self._count
