"""From the arguments of a public function to those of a row op on one manifold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._shards import any_sharded, is_sharded
from fmgnn_fast.op_table import TABLE, Op
from fmgnn_fast.op_table.sharding import rule_of_function
from fmgnn_fast.ops._arguments import (
    Curvature,
    as_rows,
    broadcast_leading,
    broadcast_over,
    check_points,
    curvature,
    is_by_row,
    row_numbers,
)
from fmgnn_fast.ops._precision import widest
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._sharding import on_shards

# For each op: its function, the defaults of all that follows its vectors, the position of each
# argument, its scalar if any, and whether `k` may be None.
_CALLS = {
    name: (
        RUN[name],
        tuple(op.defaults.values())[len(op.vectors) :],
        {argument: position for position, argument in enumerate(op.arguments)},
        op.scalars[0] if op.scalars else "",
        "k" not in op.operands or op.operands["k"].optional,
    )
    for name, op in TABLE.items()
    if op.formula or op.paired
}
_RULES = {name: rule_of_function(name, TABLE[name]) for name in _CALLS}


def row_op(name: str, *vectors: Tensor, k: Curvature | None, **named: Tensor | bool) -> Tensor:
    """Run an op of the table on vectors `[..., d]`, whose leading dimensions broadcast.

    `named` holds the op's scalar, as a tensor, and its flags. A flag that is not given takes
    its declared default. Both `k` and the scalar may be `[..., 1]`, and then broadcast too.
    """
    run, defaults, positions, scalar, k_is_optional = _CALLS[name]
    if type(k) is not float or scalar:
        if any_sharded((*vectors, k, named[scalar]) if scalar else (*vectors, k)):
            return _on_shards(TABLE[name], vectors, {"k": k, **named})
        if is_by_row(k) or (scalar and is_by_row(named[scalar])):
            return _with_numbers_by_row(TABLE[name], vectors, {"k": k, **named})
    first, shape = vectors[0], None
    for v in vectors:
        # Whole matrices of one shape are what the op takes, and its launch checks the rest.
        is_whole = type(v) is Tensor or (isinstance(v, Tensor) and not is_sharded(v))
        if not (is_whole and v.dim() == 2 and (v is first or v.shape == first.shape)):
            if any_sharded(vectors):
                return _on_shards(TABLE[name], vectors, {"k": k, **named})
            vectors, shape = _as_rows(TABLE[name], vectors)
            break
    arguments = [*vectors, *defaults]
    if k is not None or not k_is_optional:
        arguments[positions["k"]] = curvature(k, first)
    for argument in named:
        value = named[argument]
        if argument == scalar:
            value = _as_scalar(argument, value, first)
        arguments[positions[argument]] = value
    out = run(*arguments)
    return out if shape is None else _with_leading_axes(out, shape)


def _on_shards(op: Op, vectors: Sequence[Tensor], named: dict[str, Any]) -> Tensor:
    def on_local(**local: Any) -> Tensor:
        own_vectors = [local.pop(name) for name in op.vectors]
        return row_op(op.name, *own_vectors, **local)

    given = dict(zip(op.vectors, vectors, strict=True))
    return on_shards(_RULES[op.name], on_local, given | named)


def _with_numbers_by_row(op: Op, vectors: Sequence[Tensor], named: dict[str, Any]) -> Tensor:
    first = vectors[0]
    _checks.check_dense(op.vectors[0], first)
    check_points(op.vectors[0], first)
    numbers = {name: named[name] for name in ("k", *op.scalars)}
    for name, value in numbers.items():
        if is_by_row(value):
            first = broadcast_over(first, name, value)
    rows, shape = _as_rows(op, (first, *vectors[1:]))
    for name, value in numbers.items():
        if is_by_row(value):
            named[name] = row_numbers(name, value, shape[:-1], first)
        else:
            named[name] = curvature(value, first) if name == "k" else _as_scalar(name, value, first)
    others = [named.get(name, op.defaults[name]) for name in list(op.arguments)[len(rows) :]]
    return _with_leading_axes(RUN[op.name](*rows, *others), shape)


def _with_leading_axes(out: Tensor, shape: torch.Size) -> Tensor:
    """The op's vectors or numbers, for arguments of this shape."""
    if len(shape) == 2:
        return out
    return out.view(*shape) if out.dim() == 2 else out.view(shape[:-1])


def _as_scalar(name: str, value: Any, like: Tensor) -> Tensor:
    """Brings a tensor into the form of an op's scalar.

    Unlike `scalar`, it does not read the value, so one that is not finite gives NaN.
    """
    _checks.check_dense(name, value)
    return (value if value.dim() == 1 else value.reshape(1)).to(like.device, widest(like))


def _as_rows(op: Op, vectors: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], torch.Size]:
    """The vectors as matrices, and the shape that they broadcast to."""
    if op.biases:  # all rows share every vector but the first
        _checks.check_dense(op.vectors[0], vectors[0])
        check_points(op.vectors[0], vectors[0])
        return (as_rows(vectors[0]), *vectors[1:]), vectors[0].shape
    if all(map(_is_flattened_as_a_view, vectors)):
        shape = vectors[0].shape
        if len(shape) > 1 and shape[-1] > 0 and all(v.shape == shape for v in vectors[1:]):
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
    """Whether flattening it copies nothing, and so reads no storage before the launch's check."""
    return (
        isinstance(v, Tensor)
        and v.layout == torch.strided
        and not v.is_nested
        and v.is_contiguous()
    )
