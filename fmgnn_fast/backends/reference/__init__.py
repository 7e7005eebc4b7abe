"""Every op in plain PyTorch: the judge of the kernels, and the fallback on any device.

It shares no code with the kernels, and has derivatives of every order and mode.
"""

from fmgnn_fast.backends.reference.ops import (
    GIVE_NUMBERS,
    aggregate,
    cdist,
    coreset_readout,
    dist,
    expmap0,
    fuse,
    fuse_tangent,
    linear,
    logmap0,
    method,
    mobius_add,
    pair_sqdist,
    project,
)

__all__ = [
    "GIVE_NUMBERS",
    "aggregate",
    "cdist",
    "coreset_readout",
    "dist",
    "expmap0",
    "fuse",
    "fuse_tangent",
    "linear",
    "logmap0",
    "method",
    "mobius_add",
    "pair_sqdist",
    "project",
]
