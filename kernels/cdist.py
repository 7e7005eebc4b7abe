"""All distances between `x [B, N, d]` and `y [B, K, d]`."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from . import all_pairs
from .formulas import lorentz_pairs
from .formulas.pair_function import PairFunction
from .formulas.stereographic_pairs import EUCLIDEAN, GEODESIC
from .launch import multiprocessors


def _is_few_to_many(x: Tensor, y: Tensor) -> bool:
    """Whether x and y should change places, so that the many points fill the tiles' rows.

    They are then read only once.
    """
    rows, columns = x.shape[1], y.shape[1]
    return x.dtype == y.dtype and rows <= 32 and columns >= 128 * multiprocessors(x.device)


def _function(given: PairFunction | None, k: Tensor | None) -> PairFunction:
    return given or (EUCLIDEAN if k is None else GEODESIC)


def forward(x: Tensor, y: Tensor, k: Tensor | None, distance: PairFunction | None = None) -> Tensor:
    """Returns all distances.

    `distance` must be symmetric in its two points, and is by default the stereographic one.
    """
    function = _function(distance, k)
    if _is_few_to_many(x, y):
        return all_pairs.forward(function, y, x, k).mT.contiguous()
    return all_pairs.forward(function, x, y, k)


def backward(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    y: Tensor,
    k: Tensor | None,
    distance: PairFunction | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    function = _function(distance, k)
    if _is_few_to_many(x, y):
        swapped = needs[1], needs[0], needs[2]
        d_y, d_x, d_k = all_pairs.backward(function, grad.mT, swapped, y, x, k)
        return d_x, d_y, d_k
    return all_pairs.backward(function, grad, needs, x, y, k)


lorentz_forward = partial(forward, distance=lorentz_pairs.GEODESIC)
lorentz_backward = partial(backward, distance=lorentz_pairs.GEODESIC)
