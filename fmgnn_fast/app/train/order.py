"""The order of an epoch's examples, which for a large graph's links is too long to hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmgnn_fast.app.data.topology import hashed

_MOST_SHUFFLED = 2**22  # examples
_ROUNDS = 4


def drawn_batches(
    examples: int, batches: int, size: int, random: np.random.Generator
) -> Sequence[Tensor]:
    """Draws so many batches of up to this size and of even sizes, with no example in two."""
    taken = min(examples, batches * size)
    if examples > _MOST_SHUFFLED:
        return _Permuted(examples, taken, batches, random.integers(2**62, size=_ROUNDS).tolist())
    return torch.from_numpy(random.choice(examples, taken, replace=False)).tensor_split(batches)


class _Permuted(Sequence[Tensor]):
    """Works a batch out when it is asked for, by a Feistel network on the examples' numbers.

    A result beyond the last example goes through it again (Black and Rogaway 2002).
    """

    def __init__(self, examples: int, taken: int, batches: int, salts: list[int]) -> None:
        self._examples, self._taken, self._batches, self._salts = examples, taken, batches, salts
        self._half_bits = -(-examples.bit_length() // 2)

    def __len__(self) -> int:
        return self._batches

    def __getitem__(self, number: Any) -> Any:
        number = range(self._batches)[number]
        first, end = (n * self._taken // self._batches for n in (number, number + 1))
        drawn = self._mixed(np.arange(first, end))
        while len(beyond := np.flatnonzero(drawn >= self._examples)):
            drawn[beyond] = self._mixed(drawn[beyond])
        return torch.from_numpy(drawn)

    def _mixed(self, numbers: np.ndarray) -> np.ndarray:
        half = 2**self._half_bits
        left, right = np.divmod(numbers, half)
        for salt in self._salts:
            left, right = right, left ^ hashed(right, salt) % half
        return left * half + right
