"""Differentiable ops on the hyperboloid, whose points are given by their space coordinates alone.

A point is any vector `x [..., d]`, and its time `√(‖x‖² - 1/k)` is never stored. So no point can
leave the manifold. Formulas write `cosh(x) = √(1 - k‖x‖²)` for the time in radii of `1/√-k`.

`k` is the curvature, as in `fmgnn_fast.ops`: MERU's `-curv`, `-1/k` of geoopt's `Lorentz`, and
`-1/c` of HyperCore. 0 is flat space, and a fixed `k` above 0 is an error. A trained one that passes
0 counts as `-|k|`, so it keeps its gradient. So does every tensor on a GPU or in a compiled
program, since it is not read.
"""

from fmgnn_fast.lorentz._attention import attention
from fmgnn_fast.lorentz._knn import knn
from fmgnn_fast.lorentz._means import centroid
from fmgnn_fast.lorentz._pairs import cdist, contrastive_loss
from fmgnn_fast.lorentz._points import (
    dist,
    expmap0,
    exterior_angle,
    from_ball,
    half_aperture,
    logmap0,
    residual,
    to_ball,
    translate,
    with_time,
)

__all__ = [
    "attention",
    "cdist",
    "centroid",
    "contrastive_loss",
    "dist",
    "expmap0",
    "exterior_angle",
    "from_ball",
    "half_aperture",
    "knn",
    "logmap0",
    "residual",
    "to_ball",
    "translate",
    "with_time",
]
