"""From the arguments of a public function to those of a row op on one manifold."""

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.op_table import TABLE
from fmgnn_fast.op_table.declaration import Flag
from fmgnn_fast.ops._arguments import (
    Curvature,
    as_rows,
    broadcast_leading,
    check_points,
    curvature,
    with_shape,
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
    if any(v.shape != first.shape for v in vectors[1:]):
        # geoopt's methods broadcast the last axis too.
        vectors = (
            torch.broadcast_tensors(*vectors) if op.api == "geoopt" else broadcast_leading(given, 1)
        )
    shape = vectors[0].shape

    scalars = None if k is None and op.operands["k"].optional else curvature(k, first)
    if scalars is not None and r is not None:
        scalars = torch.cat([scalars, r.reshape(1).to(scalars)])
    named = {"k": scalars, **dict(zip(op.vectors, map(as_rows, vectors), strict=True)), **flags}
    out = RUN[name](
        *[
            named.get(n, declared.default if isinstance(declared, Flag) else None)
            for n, declared in op.arguments.items()
        ]
    )
    return with_shape(out, shape if out.dim() == 2 else shape[:-1])
