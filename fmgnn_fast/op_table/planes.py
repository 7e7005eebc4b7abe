"""Signed distances to hyperplanes, and the point of a Poincaré linear layer."""

from .arguments import Bounded, Choice, Products, Vectors
from .common import ROWS, VECTOR, K
from .declaration import Op

OPS = [
    Op(
        "plane_logits",
        {
            "x": ROWS,
            "products": Products("rows columns", of="x"),  # with the planes' normals
            # For "ganea" each plane's scale and β; else its normal's square and its offset.
            "sizes": Bounded("columns", within=(1, 4)),
            "offsets": Bounded("columns", within=(-0.5, 0.5), in_radii=True),
            "k": K,
            "planes": Choice(("hnn", "ganea", "lorentz")),
        },
        "rows columns",
        reference="planes.plane_logits",
        triton=("planes.logits_forward", "planes.logits_backward"),
        api="nn",
        serves=("ops.dist2plane",),
    ),
    Op(
        "logits_to_point",
        {"v": Vectors(VECTOR, extent=(12.0, 1.3)), "k": K},
        VECTOR,
        reference="planes.logits_to_point",
        triton=("planes.point_forward", "planes.point_backward"),
        api="nn",
        projected=True,
    ),
]
