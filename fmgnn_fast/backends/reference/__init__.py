"""Every op in plain PyTorch: the judge of the kernels, and the fallback on any device.

It shares no code with the kernels, and has derivatives of every order and mode.
"""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.backends.reference.precision import finite_or_nan, like, wide
from fmgnn_fast.op_table import Op


def function_of(op: Op) -> Callable[..., Tensor]:
    """The op as a function of the arguments of its schema."""
    return _named(op.reference) if op.reference else _row_op(op, _named(str(op.formula)))


def _named(name: str) -> Callable[..., Tensor]:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)


def _row_op(op: Op, formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A row op on one manifold, computed in float64.

    Its formula takes the vectors, `k`, and by their names the op's scalar and flags. Both numbers
    are `[rows or 1, 1]`. The flag `project` of a projected op is applied here, not by the formula.
    """
    flags = [name for name in op.options if not (op.projected and name == "project")]

    def run(*args: Any) -> Tensor:
        given = dict(zip(op.arguments, args, strict=True))
        k: Any = None if given["k"] is None else finite_or_nan(given["k"])[:, None]
        named = {name: finite_or_nan(given[name])[:, None] for name in op.scalars}
        named.update({name: given[name] for name in flags})
        out = formula(*[wide(given[name]) for name in op.vectors], k, **named)
        if op.projected and given.get("project", True):
            out = formulas.project(out, k, args[0].dtype)
        return like(args[0], out.squeeze(-1) if op.result == "rows" else out)

    return run
