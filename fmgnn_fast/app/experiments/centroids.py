"""How far embeddings as a whole move between runs: the paper's centroid offset."""

import torch
from torch import Tensor

from fmgnn_fast import ops


def centroid_and_scale(embedding: Tensor, curvature: float | None) -> tuple[Tensor, float]:
    """The centroid of tangent vectors as a point, and the mean distance of their points from it.

    The mean is taken in the tangent space: on the projected sphere, one point near the antipode
    would decide a mean of coordinates.
    """
    points, centroid = embedding.double(), embedding.double().mean(0)
    if curvature is not None:
        points, centroid = ops.expmap0(points, curvature), ops.expmap0(centroid, curvature)
    return centroid, float(ops.dist(points, centroid, curvature).mean())


def normalized_offset(
    centroids: list[list[float]], scales: list[float], curvature: float | None
) -> float:
    """The mean distance between the centroids of two runs, over the mean scale."""
    points, runs = torch.tensor(centroids, dtype=torch.float64), len(centroids)
    offset = ops.cdist(points, points, curvature).sum() / (runs * (runs - 1))
    return float(offset / torch.tensor(scales).mean())
