"""Differentiable ops on the κ-stereographic manifolds: a ball (k < 0), flat space, a sphere."""

from fmgnn_fast.ops._aggregate import aggregate
from fmgnn_fast.ops._distances import cdist, dist, pair_sqdist
from fmgnn_fast.ops._embedding import distortion, product_cdist, ranks, sampled_loss
from fmgnn_fast.ops._entities import (
    entity_loss,
    entity_ranks,
    entity_scores,
    entity_sqdist,
    top_entities,
)
from fmgnn_fast.ops._frechet import frechet_mean
from fmgnn_fast.ops._fuse import fuse, fuse_tangent
from fmgnn_fast.ops._givens import attend_and_translate, givens, rotate_and_translate
from fmgnn_fast.ops._knn import knn
from fmgnn_fast.ops._maps import expmap0, logmap0, mobius_add, project
from fmgnn_fast.ops._midpoint import midpoint
from fmgnn_fast.ops._planes import dist2plane
from fmgnn_fast.ops._pool import coreset_pool
from fmgnn_fast.ops._readout import coreset_readout

__all__ = [
    "aggregate",
    "attend_and_translate",
    "cdist",
    "coreset_pool",
    "coreset_readout",
    "dist",
    "dist2plane",
    "distortion",
    "entity_loss",
    "entity_ranks",
    "entity_scores",
    "entity_sqdist",
    "expmap0",
    "frechet_mean",
    "fuse",
    "fuse_tangent",
    "givens",
    "knn",
    "logmap0",
    "midpoint",
    "mobius_add",
    "pair_sqdist",
    "product_cdist",
    "project",
    "ranks",
    "rotate_and_translate",
    "sampled_loss",
    "top_entities",
]
