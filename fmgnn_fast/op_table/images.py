"""The steps of the layers on images: the activation, and the three steps of a batch norm."""

from .arguments import Curvatures, Scalar, Vectors
from .axes import BY_ROW
from .common import MANIFOLD, NUMBER, ROWS, VECTOR, K
from .declaration import Op

_K, _HYPERBOLIC_K = Curvatures(BY_ROW), Curvatures(BY_ROW, hyperbolic=True)
_IN_BALL = Vectors("width", extent=(0.8, 0.5))
_FAR, _ONE_FAR = Vectors(VECTOR, extent=(4.0, 4.0)), Vectors("width", extent=(3.0, 3.0))
_SCALE = Scalar(BY_ROW, example=0.7)


def _row_op(
    name: str, result: str, projected: bool = False, **arguments: Vectors | Curvatures | Scalar
) -> Op:
    return Op(name, arguments, result, f"images.{name}", api="nn", projected=projected)


OPS = [
    _row_op("poincare_relu", VECTOR, projected=True, x=ROWS, k=_K),
    _row_op("poincare_deviation", NUMBER, x=ROWS, mean=_IN_BALL, k=_K),
    _row_op("lorentz_deviation", NUMBER, x=_FAR, mean=_ONE_FAR, k=_HYPERBOLIC_K),
    _row_op(
        "poincare_recenter",
        VECTOR,
        projected=True,
        x=ROWS,
        mean=_IN_BALL,
        center=_IN_BALL,
        k=_K,
        scale=_SCALE,
    ),
    _row_op(
        "lorentz_recenter",
        VECTOR,
        x=_FAR,
        mean=_ONE_FAR,
        center=_ONE_FAR,
        k=_HYPERBOLIC_K,
        scale=_SCALE,
    ),
    Op(
        "point_sums",
        {"x": Vectors("sets rows width"), "k": K, "manifold": MANIFOLD},
        "sets width+2",  # the count, then the sums of the points' time and space on the hyperboloid
        reference="images.point_sums",
        triton=("point_sums.forward", "point_sums.backward"),
        wide_result=True,
        api="nn",
        test_sizes={"sets": 2},
    ),
]
