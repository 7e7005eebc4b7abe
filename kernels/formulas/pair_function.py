"""An all-pairs op is a matrix product x yᵀ, and then a scalar function of each of its entries."""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import triton.language as tl

from ..language import inline


@dataclass(frozen=True, eq=False, repr=False)
class DeviceFunctions:
    """Device functions and constants that reach a kernel together, as one constant."""

    def __repr__(self) -> str:
        """A text that changes with the source. Triton's cache on disk knows a constant by it."""
        return f"{type(self).__name__}({self._digest})"

    @cached_property
    def _digest(self) -> str:
        values = (getattr(self, field.name) for field in fields(self))
        keys = (str(getattr(value, "cache_key", value)) for value in values)
        return hashlib.sha256(" ".join(keys).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PairFunction(DeviceFunctions):
    """The scalar function of a pair, in three forms. `stereographic_pairs.py` is the model.

    A pair that does not *fit* one form goes on to the next. `x` and `y` below are the `term_count`
    numbers that `terms(square, k, grid)` makes of a point's ‖x‖² and k, both in float64.

    From the tensor cores, in float32:

        forward(product, x, y, k, UNIT)              -> fits, value
        adjoint(product, x, y, k, d_value, UNIT)     -> fits, (d_xx, d_yy, d_xy, d_k)

    `product` is (the one or two parts of <x, y>, (a length for x, one for y)). A sum in which
    <x, y> cancels has lost too many digits if it is below half the product of those lengths. The
    first of two parts is exact, and a multiple of the product of the points' grids, so it cancels
    exactly against terms from `on_grid`.

    From x - y in float32, with `sums` = (‖x - y‖², ‖x‖² - ‖y‖², whether x = y). This is optional:

        close_forward(sums, x, y, k, UNIT)           -> fits, value
        close_adjoint(sums, x, y, k, d_value, UNIT)  -> fits, (d_xx, d_yy, d_difference2, d_k)

    In float64, with `products` = (‖x‖², <x, y>, ‖y‖², ‖x - y‖²). Float64 input starts here:

        exact_forward(products, k, UNIT)             -> value
        exact_adjoint(products, k, d_value, UNIT)    -> (d_xx, d_yy, d_difference2, d_k)

    A function with `column_terms` has a k for each row of x, as in `entity_pairs.py`. The terms of
    y then come from those, with no k, and the `k` of the tensor cores' forms is only positive if
    that of any row is. Its `scales(‖y‖², k)` gives numbers (a, b, ...) that follow the `products`,
    and the last product is ‖a x - b y‖².
    """

    term_count: int
    terms: Any
    forward: Any
    exact_forward: Any
    adjoint: Any = None
    exact_adjoint: Any = None
    close_forward: Any = None
    close_adjoint: Any = None
    unit: float = 1.0  # a constant for the functions' own use
    column_terms: Any = None
    column_term_count: int = 0
    scales: Any = None

    @property
    def has_k_by_row(self) -> bool:
        return self.column_terms is not None


@inline
def rounded_to(x: tl.tensor, grid: tl.tensor) -> tl.tensor:
    """The nearest multiple of a power of two, for a float32 below 2²² of it. 0 rounds nothing."""
    shift = grid * (1.5 * 2.0**23)
    return x + shift - shift


@inline
def on_grid(x: tl.tensor, grid: tl.tensor) -> tl.tuple:
    """A float64 as two float32: a multiple of `grid`, and the rest."""
    high = rounded_to(x.to(tl.float32), grid)
    return high, (x - high.to(tl.float64)).to(tl.float32)
