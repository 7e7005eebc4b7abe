"""The checks that follow from an op's declaration."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmgnn_fast import _checks, backends
from fmgnn_fast.op_table import Op
from fmgnn_fast.op_table.arguments import (
    Choice,
    Doubles,
    EdgeWeights,
    Floats,
    Indices,
    Number,
    Offsets,
    Operand,
    Seed,
)
from fmgnn_fast.op_table.axes import OTHER_LIMITS


class Demand(NamedTuple):
    """What is left to do for a tensor in each call, once a call like it has passed."""

    position: int
    storage_bytes: int  # from its first element to the end of its last
    needs_copy: bool  # it is lazily negated, or the kernels take it contiguous and it is not


def check_arguments(op: Op, args: Sequence[Any]) -> None:
    """Checks layouts, shapes, limits and choices, which the reference needs too.

    The compiler can trace it.
    """
    given = dict(zip(op.arguments, args, strict=True))
    sizes: dict[str, int] = {}
    for name in op.sizing_order:
        if given[name] is not None:
            _checks.check_dense(name, given[name])
            _check_shape(op, name, given[name], sizes)
    if op.paired:
        even = "[..., d] with an even d, as its coordinates turn in pairs"
        _checks.check_shape(op.vectors[0], args[0], sizes["width"] % 2 == 0, even)
    for name, option in op.options.items():
        if isinstance(option, Choice):
            _checks.check_choice(name, given[name], option.values)
        elif isinstance(option, Number) and not option.least <= given[name] <= option.most:
            raise ValueError(
                f"{name} must be from {option.least:,g} to {option.most:,g}, got {given[name]}"
            )


def check_indices(op: Op, args: Sequence[Any], *, backward: bool = False) -> None:
    """Checks the indices that can be read without a wait.

    On a GPU a kernel gives NaN for a bad one instead.
    """
    for position, name, declared in op.indices:
        index = args[position]
        is_unread = index is None or (declared.backward_only and not backward)
        if is_unread or not _checks.is_readable(index):
            continue
        size = op.sizes_of(args)[declared.into]
        check = (
            _checks.check_offsets if isinstance(declared, Offsets) else _checks.check_index_range
        )
        check(name, index, size)


def check_backend(op: Op, backend: str, first: object) -> None:
    if backend not in op.backends:
        raise ValueError(
            f"backend must be one with a kernel for {op.name} ({', '.join(op.backends)}), "
            f"got {backend!r}"
        )
    if isinstance(first, Tensor) and (reason := backends.unavailable_reason(backend, first.device)):
        raise RuntimeError(f"the back end {backend!r} cannot run on {first.device}: {reason}")


def check_signature(
    op: Op, backend: str, values: Sequence[Any], needs: Sequence[bool] | None
) -> None:
    """Checks all but the storage and the values. With `needs`, `values` ends with the gradient."""
    args = values if needs is None else values[:-1]
    given = dict(zip(op.arguments, args, strict=True))
    first_name, first = next(iter(given.items()))
    for name, declared in op.arguments.items():
        tensor = given[name]
        if name in op.options and isinstance(tensor, Tensor):  # its value would be remembered
            raise TypeError(f"{name} must be a plain value, got a tensor")
        if not isinstance(declared, Operand) or (tensor is None and declared.optional):
            continue
        _checks.check_dense(name, tensor)
        _checks.check_device(name, tensor.device, first_name, first)
        if dtype := _fixed_dtype(declared, first):
            _check_dtype(name, tensor, dtype)
        else:
            _checks.check_floats(**{first_name: first, name: tensor})
    check_arguments(op, args)
    check_backend(op, backend, first)
    if needs is not None:
        _checks.check_dense("grad", grad := values[-1])
        _checks.check_device("grad", grad.device, first_name, first)
        _check_dtype("grad", grad, torch.float64 if op.wide_result else first.dtype)
        shape = op.result_shape(op.sizes_of(args))
        _checks.check_shape("grad", grad, list(grad.shape) == shape, "{}, the result's", shape)
        _check_needs(op, given, needs)


def _check_needs(op: Op, given: dict[str, Any], needs: Sequence[bool]) -> None:
    if len(needs) != len(given):
        raise ValueError(f"needs must have an entry for each of {', '.join(given)}, got {needs}")
    for (name, value), need in zip(given.items(), needs, strict=True):
        if need and not (isinstance(value, Tensor) and op.operands[name].differentiable):
            raise ValueError(f"needs asks for the gradient of {op.name}'s {name}, which has none")


def _fixed_dtype(operand: Operand, first: Tensor) -> torch.dtype | None:
    if isinstance(operand, Doubles):
        return torch.float64
    if isinstance(operand, EdgeWeights):
        return torch.promote_types(first.dtype, torch.float32)
    if isinstance(operand, Indices):
        return getattr(torch, operand.dtype)
    if isinstance(operand, Seed):
        return torch.int64
    return None


def _check_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")


def _check_shape(op: Op, name: str, tensor: Tensor, sizes: dict[str, int]) -> None:
    """Checks one tensor's shape.

    `sizes` holds those that earlier arguments have fixed, and gains this one's.
    """
    operand = op.operands[name]
    if tensor.dim() != len(operand.axes):
        raise _shape_error(name, operand, tensor, "")
    for axis, length in zip(operand.axes, tensor.shape, strict=True):
        size = length - axis.extra
        if axis.name is None:
            if size != 0:
                raise _shape_error(name, operand, tensor, "")
        elif axis.name in sizes:
            if not (size == sizes[axis.name] or (axis.may_be_one and size == 1)):
                raise _shape_error(name, operand, tensor, f" with {axis.name} = {sizes[axis.name]}")
        else:
            least, most = op.limits.get(axis.name, OTHER_LIMITS)
            # An upper bound would narrow the sizes that an exported program may be given.
            if size < least or (not torch.compiler.is_compiling() and size > most):
                within = f" with {axis.name} from {least} to the limit of {most:,}"
                raise _shape_error(name, operand, tensor, within)
            sizes[axis.name] = size


def _shape_error(name: str, operand: Operand, tensor: Tensor, detail: str) -> ValueError:
    axes = ", ".join(operand.shape.split()).replace("|", " or ")
    return ValueError(f"{name} must have shape [{axes}]{detail}, got {list(tensor.shape)}")


def demands_of(op: Op, values: Sequence[Any]) -> list[Demand]:
    demands, is_forward = [], len(values) == len(op.arguments)
    for position, (name, x) in enumerate(zip((*op.arguments, "grad"), values, strict=False)):
        if not isinstance(x, Tensor):
            continue
        if x.numel() == 0:  # a result may still be made in its likeness
            demands.append(Demand(position, 0, False))
            continue
        operand = op.operands.get(name)
        if operand is not None and operand.updated:
            _check_writable(name, x)
        takes_strides = operand is None or isinstance(operand, Floats)
        is_unread = operand is not None and operand.backward_only and is_forward
        needs_copy = x.is_neg() or not (takes_strides or is_unread or x.is_contiguous())
        demands.append(Demand(position, _checks.span_of(x), needs_copy))
    return demands


def _check_writable(name: str, matrix: Tensor) -> None:
    """Raises unless the matrix has dense rows that do not overlap.

    A launcher would copy any other layout, and the update would be lost with the copy.
    """
    (rows, width), (row_stride, stride) = matrix.shape, matrix.stride()
    if (width > 1 and stride != 1) or (rows > 1 and row_stride < width) or matrix.is_neg():
        raise ValueError(f"{name} must have dense rows that do not overlap, as it is written")
