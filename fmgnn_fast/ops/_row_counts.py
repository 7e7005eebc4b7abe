"""Calls that differ from a checked one only in their numbers of rows, as mini-batches do.

Every step then has new signatures, and a full check of each would cost more than its kernel.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fmgnn_fast.op_table import Op
from fmgnn_fast.op_table.axes import OTHER_LIMITS

# For each tensor: its position, and its length as a named size (or None for 0) plus a number.
LengthRule = list[tuple[int, str | None, int]]


def signature_but_for_lengths(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """It is None unless every tensor is contiguous, and none is lazily negated."""
    signature = []
    for x in values:
        if not isinstance(x, Tensor):
            signature.append(x)
        elif x.is_contiguous() and not x.is_neg():
            signature.append((x.dim(), x.shape[1:], x.dtype, x.is_cpu or x.device))
        else:
            return None
    return tuple(signature)


def length_rule(op: Op, values: Sequence[Any]) -> LengthRule:
    """From a call that has passed: how the first axes may change while all the others stay."""
    every_axes = [operand.axes for operand in op.operands.values()] + [op.result_axes]
    tied = {axis.name for axes in every_axes for axis in axes[1:]} | {*op.limits, *op.options}
    free = {name: size for name, size in op.sizes_of(values).items() if name not in tied}
    rule: LengthRule = []
    for position, (name, x) in enumerate(zip((*op.arguments, "grad"), values, strict=False)):
        if isinstance(x, Tensor) and x.dim():
            axis = (op.result_axes if name == "grad" else op.operands[name].axes)[0]
            follows = free.get(str(axis.name)) == x.shape[0] - axis.extra
            rule.append((position, axis.name, axis.extra) if follows else (position, None, len(x)))
    return rule


def obeys(rule: LengthRule, values: Sequence[Any]) -> bool:
    sizes: dict[str | None, int] = {None: 0}
    least, most = OTHER_LIMITS
    for position, name, extra in rule:
        size = values[position].shape[0] - extra
        if sizes.setdefault(name, size) != size or not least <= size <= most:
            return False
    return True
