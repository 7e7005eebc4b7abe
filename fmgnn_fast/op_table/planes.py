"""Signed distances to hyperplanes, and the point of a Poincaré linear layer."""

from .arguments import Argument, Bounded, Choice, Products
from .common import ROWS, K
from .declaration import Op

_POINTS_AND_PLANES: dict[str, Argument] = {
    "x": ROWS,
    "products": Products("rows columns", of="x"),  # with the planes' normals
    # For "ganea" each plane's scale and β; else its normal's square and its offset.
    "sizes": Bounded("columns", within=(1, 4)),
    "offsets": Bounded("columns", within=(-0.5, 0.5), in_radii=True),
    "k": K,
    # "tangent" is "hnn" for the point expmap0(x), given x and its products.
    "planes": Choice(("hnn", "ganea", "lorentz", "tangent")),
}

OPS = [
    Op(
        "plane_logits",
        _POINTS_AND_PLANES,
        "rows columns",
        reference="planes.plane_logits",
        triton=("planes.logits_forward", "planes.logits_backward"),
        api="nn",
        serves=("ops.dist2plane",),
        broadcasts=True,
    ),
    Op(
        "plane_point",  # the logits' point, in one op so that backward keeps no logits
        _POINTS_AND_PLANES,
        "rows columns",
        reference="planes.plane_point",
        triton=("planes.point_forward", "planes.point_backward"),
        api="nn",
        projected=True,
        coupled=("columns",),
    ),
]
