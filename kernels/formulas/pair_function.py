"""An all-pairs op is a matrix product x yᵀ, and then a scalar function of each of its entries."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, eq=False, repr=False)
class PairFunction:
    """The device functions that make up such an op. `formulas/distance.py` is the model.

    On tensor cores, in float32:

        terms(square, k)                                   -> `term_count` numbers for a point
        forward(xy, x_terms, y_terms, k, UNIT)             -> the value
        adjoint(xy, x_terms, y_terms, k, d_value, UNIT)    -> fits, (d_xy, d_xx, d_yy, d_k)

    `terms` gets ‖x‖² and k in float64. A pair that float32 cannot serve has the value NaN, and
    `fits` false. Those pairs, and all pairs of float64 input, are done in float64 from
    `products` = (‖x‖², <x, y>, ‖y‖², ‖x - y‖²):

        exact_forward(products, k, UNIT)                   -> the value
        exact_adjoint(products, k, d_value, UNIT)          -> (d_xx, d_yy, d_difference2, d_k)
    """

    term_count: int
    terms: Any
    forward: Any
    adjoint: Any
    exact_forward: Any
    exact_adjoint: Any
    unit: float = 1.0  # a constant for the functions' own use

    def __repr__(self) -> str:
        """Triton's cache on disk knows a constant by this text, so it follows the source."""
        return f"PairFunction({self.term_count}, {self.unit}, {self._digest})"

    @cached_property
    def _digest(self) -> str:
        functions = self.terms, self.forward, self.adjoint, self.exact_forward, self.exact_adjoint
        keys = (getattr(function, "cache_key", "interpreted") for function in functions)
        return hashlib.sha256("".join(keys).encode()).hexdigest()[:16]
