"""Differentiable ops on the hyperboloid, whose points are given by their space coordinates alone.

`k` is the curvature, at most 0, as in `fmgnn_fast.ops`. docs/lorentz.md has the formulas.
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
