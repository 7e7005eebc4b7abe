"""The base classes of the layers that work in one hyperbolic space."""

from torch import Tensor

from fmgnn_fast.limits import as_curvature
from fmgnn_fast.nn._curvature import Curved


class Hyperbolic(Curved):
    """A layer with one curvature `k`, which starts below 0."""

    _may_be_flat = False  # a ball can be, but a flat hyperboloid has no time coordinate

    def __init__(self, curvature: float | Tensor, learn_curvature: bool) -> None:
        super().__init__()
        self.curvature = as_curvature(curvature)
        if self.curvature > 0 or (self.curvature == 0 and not self._may_be_flat):
            bound = "at most" if self._may_be_flat else "below"
            raise ValueError(f"curvature must be {bound} 0, got {self.curvature}")
        self._hold_curvature(curvature, self.curvature, learn_curvature)

    def reset_parameters(self) -> None:
        self._reset_curvature(self.curvature)

    def extra_repr(self) -> str:
        return f"curvature={self.curvature}"


class InBall(Hyperbolic):
    """A layer on points of the Poincaré ball."""

    _may_be_flat = True
