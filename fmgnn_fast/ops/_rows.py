"""From the arguments of a public function to those of a row op on one manifold."""

from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.op_table import TABLE
from fmgnn_fast.ops._arguments import (
    Curvature,
    as_rows,
    broadcast_leading,
    check_points,
    curvature,
)
from fmgnn_fast.ops._registry import RUN


def row_op(
    name: str, *vectors: Tensor, k: Curvature | None, r: Tensor | None = None, **flags: bool
) -> Tensor:
    """Run an op of the table on vectors `[..., d]`, whose leading dimensions broadcast.

    `r` is a scalar that follows `k`. A flag that is not given takes its declared default.
    """
    op = TABLE[name]
    given = dict(zip(op.vectors, vectors, strict=True))
    _checks.check_floats(**given)
    first = vectors[0]
    check_points(op.vectors[0], first)
    shape = first.shape
    if any(v.shape != shape for v in vectors[1:]):
        if op.api == "geoopt":  # whose methods broadcast the last axis too
            vectors = torch.broadcast_tensors(*vectors)
        else:
            vectors = broadcast_leading(given, 1)
        shape = vectors[0].shape

    arguments: dict[str, Any] = {**op.defaults, **flags}  # in the order of the schema
    for argument, v in zip(op.vectors, vectors, strict=True):
        arguments[argument] = as_rows(v)
    if k is not None or not op.operands["k"].optional:
        k = curvature(k, first)
        arguments["k"] = k if r is None else torch.cat([k, r.reshape(1).to(k)])
    out = RUN[name](*arguments.values())
    return out if len(shape) == 2 else out.view(shape if out.dim() == 2 else shape[:-1])
