"""From the arguments of a public function to those of a row op on one manifold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast.op_table import TABLE, Op
from fmgnn_fast.ops._arguments import (
    Curvature,
    as_rows,
    broadcast_leading,
    check_points,
    curvature,
)
from fmgnn_fast.ops._precision import widest
from fmgnn_fast.ops._registry import RUN

# For each op: its function, the defaults of all that follows its vectors, the position of each
# argument, its scalars, and whether `k` may be None.
_CALLS = {
    name: (
        RUN[name],
        tuple(op.defaults.values())[len(op.vectors) :],
        {argument: position for position, argument in enumerate(op.arguments)},
        op.scalars,
        op.operands["k"].optional,
    )
    for name, op in TABLE.items()
    if op.formula
}


def row_op(name: str, *vectors: Tensor, k: Curvature | None, **named: Tensor | bool) -> Tensor:
    """Run an op of the table on vectors `[..., d]`, whose leading dimensions broadcast.

    `named` holds the op's scalar, as a tensor, and its flags. A flag that is not given takes
    its declared default.
    """
    run, defaults, positions, scalars, k_is_optional = _CALLS[name]
    first, shape = vectors[0], None
    for v in vectors:
        # Matrices of one shape are what the op takes, and its launch checks the rest.
        if not (isinstance(v, Tensor) and v.dim() == 2 and (v is first or v.shape == first.shape)):
            vectors, shape = _as_rows(TABLE[name], vectors)
            break
    arguments = [*vectors, *defaults]
    if k is not None or not k_is_optional:
        arguments[positions["k"]] = curvature(k, first)
    for argument in named:
        value = named[argument]
        if argument in scalars:
            value = _as_scalar(argument, value, first)
        arguments[positions[argument]] = value
    out = run(*arguments)
    if shape is None or len(shape) == 2:
        return out
    return out.view(*shape) if out.dim() == 2 else out.view(shape[:-1])


def _as_scalar(name: str, value: Any, like: Tensor) -> Tensor:
    """Unlike `scalar`, it does not read the value. One that is not finite gives NaN."""
    _checks.check_dense(name, value)
    return (value if value.dim() == 1 else value.reshape(1)).to(like.device, widest(like))


def _as_rows(op: Op, vectors: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], torch.Size]:
    """The vectors as matrices, and the shape that they broadcast to."""
    if all(map(_is_flattened_as_a_view, vectors)):
        shape = vectors[0].shape
        if len(shape) > 2 and shape[-1] > 0 and all(v.shape == shape for v in vectors[1:]):
            return tuple([v.flatten(0, -2) for v in vectors]), shape
    given = dict(zip(op.vectors, vectors, strict=True))
    _checks.check_floats(**given)
    check_points(op.vectors[0], vectors[0])
    if any(v.shape != vectors[0].shape for v in vectors[1:]):
        if op.api == "geoopt":  # whose methods broadcast the last axis too
            vectors = torch.broadcast_tensors(*vectors)
        else:
            vectors = broadcast_leading(given, 1)
    return tuple(as_rows(v) for v in vectors), vectors[0].shape


def _is_flattened_as_a_view(v: object) -> bool:
    """Nothing then reads its storage before the launch has checked it."""
    return (
        isinstance(v, Tensor)
        and v.layout == torch.strided
        and not v.is_nested
        and v.is_contiguous()
    )
