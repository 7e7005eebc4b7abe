"""Joins the ops that give indices to the dispatcher. Autograd need not know of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks, backends
from fmgnn_fast.backends.reference import function_of
from fmgnn_fast.op_table import SEARCHES, Op
from fmgnn_fast.ops._launch import launch
from fmgnn_fast.ops._registry import check_one_device, register
from fmgnn_fast.ops._validation import check_arguments, check_indices


def define_search(op: Op) -> Callable[..., Tensor]:
    """Register an op, and return the function that runs it on the arguments of its schema."""
    name, formula = op.name, function_of(op)

    def on_reference(*args: Any) -> Tensor:
        check_arguments(op, args)
        check_indices(op, args)
        return formula(*args)

    def fake(backend: str, *args: Any) -> Tensor:
        check_one_device(op, args)
        return args[0].new_empty(op.result_shape(op.sizes_of(args)), dtype=torch.int64)

    def real(backend: str, *args: Any) -> Tensor:
        return launch(op, backend, args)

    dispatched = register(name, op, f"(str backend, {op.schema}) -> Tensor", real, fake)

    def run(*given: Any) -> Tensor:
        args = [x.detach() if isinstance(x, Tensor) else x for x in given]
        backend = backends.backend_for(args[0], name)
        if backend == "reference" or _checks.is_transformed():
            return on_reference(*args)
        return launch(op, backend, args) if _checks.is_plain(args) else dispatched(backend, *args)

    return run


SEARCH = {name: define_search(op) for name, op in SEARCHES.items()}
