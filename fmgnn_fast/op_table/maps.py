"""Row ops on one κ-stereographic manifold: the public maps, and the steps of a midpoint."""

from .arguments import Curvatures, Flag, Vectors
from .axes import BY_ROW
from .common import LORENTZ_POINTS, NUMBER, ROWS, VECTOR
from .declaration import Op

_K, _K_OR_EUCLIDEAN = Curvatures(BY_ROW), Curvatures(BY_ROW, optional=True)

OPS = [
    Op(
        "expmap0",
        {"v": Vectors(VECTOR, extent=(4.0, 1.3), usual_norm=1.0), "k": _K},
        VECTOR,
        "point_ops.expmap0",
        cuda=True,
        projected=True,
    ),
    Op("logmap0", {"x": ROWS, "k": _K}, VECTOR, "point_ops.logmap0", cuda=True),
    Op(
        "project",
        {"x": Vectors(VECTOR, extent=(1.5, 1.5)), "k": _K},
        VECTOR,
        "point_ops.project",
        cuda=True,
        projected=True,
    ),
    Op(
        "mobius_add",
        {"x": ROWS, "y": ROWS, "k": _K},
        VECTOR,
        "point_ops.mobius_add",
        cuda=True,
        projected=True,
    ),
    Op("dist", {"x": ROWS, "y": ROWS, "k": _K_OR_EUCLIDEAN}, NUMBER, "point_ops.dist", cuda=True),
    Op("conformal_factor", {"x": ROWS, "k": _K}, NUMBER, "midpoint.conformal_factor", api="nn"),
    Op(
        "midpoint_from_sum",
        {"x": LORENTZ_POINTS, "k": _K, "project": Flag(True)},
        VECTOR,
        "midpoint.from_sum",
        api="nn",
        serves=("ops.midpoint",),
        projected=True,
    ),
]
