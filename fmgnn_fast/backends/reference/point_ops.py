"""The row ops on one stereographic manifold, by their names in the op table."""

from torch import Tensor

from fmgnn_fast.backends.reference.formulas import dist, mobius_add
from fmgnn_fast.backends.reference.formulas import exp as expmap0
from fmgnn_fast.backends.reference.formulas import log as logmap0

__all__ = ["dist", "expmap0", "logmap0", "mobius_add", "project"]


def project(x: Tensor, k: Tensor) -> Tensor:
    """The op is declared `projected`, which leaves its formula nothing to do."""
    return x
