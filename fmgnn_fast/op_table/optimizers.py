"""The step of the Riemannian optimisers. It works in place, and has no gradient."""

from typing import NamedTuple

from .arguments import Curvatures, Flag, Floats, Indices, Record
from .common import MANIFOLD
from .declaration import Op


class StepRates(NamedTuple):
    """The `rates` of `riemannian_step`. `optim.RiemannianAdam` has the formulas."""

    weight_decay: float
    momentum_decay: float
    momentum_gain: float
    step_size: float
    square_decay: float = 0.0
    square_correction: float = 1.0
    eps: float = 0.0


def _state(shape: str, optional: bool = True) -> Floats:
    return Floats(shape, optional=optional, differentiable=False, updated=True)


OPS = [
    Op(
        "riemannian_step",
        {
            "x": _state("rows width", optional=False),
            "gradient": Floats("count width", differentiable=False),
            "indices": Indices("count", "int64", into="rows", optional=True),
            "momentum": _state("rows width"),
            "mean_square": _state("rows 1"),
            "max_square": _state("rows 1"),
            "k": Curvatures("1", differentiable=False),
            "rates": Record(StepRates),
            "manifold": MANIFOLD,
            "nesterov": Flag(False),
        },
        "",
        triton=("riemannian_step.update",),
        api="optim",
    )
]
