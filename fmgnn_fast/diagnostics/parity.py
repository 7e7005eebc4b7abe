"""Compares a back end with the float64 reference, for `fmgnn-fast check` and for the tests."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.backends import use_backend
from fmgnn_fast.backends.reference import formulas
from fmgnn_fast.diagnostics.examples import Examples
from fmgnn_fast.graph import Graph
from fmgnn_fast.op_table import EVERY_OP, SEARCHES, TABLE, Op
from fmgnn_fast.op_table.declaration import Function
from fmgnn_fast.ops import _arguments
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op

# In float32, relative to the largest entry; for the gradient in k, to 1 if that is larger.
VALUE_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4

COMPARED_OPS = tuple(TABLE)
MANIFOLD_OPS = tuple(name for name, op in TABLE.items() if op.has_manifolds)
CURVED_OPS = tuple(name for name in COMPARED_OPS if "k" in TABLE[name].operands)
PROJECTED_OPS = tuple(name for name, op in TABLE.items() if op.projected)

Result = dict[str, Tensor]  # "value", and each gradient under its argument's name


@dataclass(frozen=True)
class Case:
    """A call of a public op, and the gradient that comes back to it (by default a seeded one)."""

    op: str
    arguments: dict[str, Any]
    incoming: Tensor | None = None

    @property
    def floats(self) -> dict[str, Tensor]:
        return {
            name: value
            for name, value in self.arguments.items()
            if isinstance(value, Tensor) and value.is_floating_point()
        }

    @property
    def first(self) -> Tensor:
        return next(iter(self.arguments.values()))

    def replace(self, **arguments: Any) -> Case:
        return Case(self.op, self.arguments | arguments, self.incoming)

    def rounded(self, dtype: torch.dtype) -> Case:
        """Returns the case with every floating argument but `k` in this dtype."""
        return self.replace(**{name: x.to(dtype) for name, x in self.floats.items() if name != "k"})

    def on(self, device: torch.device) -> Case:
        movable = {n: x for n, x in self.arguments.items() if isinstance(x, Tensor | Graph)}
        return self.replace(**{name: x.to(device) for name, x in movable.items()})

    def call(self) -> Tensor:
        op = EVERY_OP[self.op]
        if op.function is None:
            out = _call_directly(op, dict(self.arguments), self.first)
            return out.to(self.first.dtype) if op.wide_result else out
        out = resolve(op.function)(**self.arguments, **op.function.settings)
        if op.result_into:  # a wrong index shows in the value that comes with it
            _, out = out
        return out.to(self.first.dtype) if op.function.widens else out


def resolve(function: Function) -> Callable[..., Any]:
    module, _, name = function.name.rpartition(".")
    return getattr(importlib.import_module(f"fmgnn_fast.{module}"), name)


def _call_directly(op: Op, given: dict[str, Any], first: Tensor) -> Tensor:
    if op.formula:
        vectors = [given.pop(name) for name in op.vectors]
        return row_op(op.name, *vectors, **given)
    for name in ("k", *op.scalars):
        if given.get(name) is not None:
            as_doubles = (
                _arguments.curvatures if name == "k" and op.has_spaces else _arguments.curvature
            )
            given[name] = as_doubles(given[name], first)
    return RUN[op.name](*(op.defaults | given).values())


def worst_errors(backend: str, device: torch.device) -> dict[str, tuple[float, float]]:
    """For each op, the largest error in float32 of its values and of its gradients."""
    worst = {}
    for op in (*COMPARED_OPS, *SEARCHES):
        declared = EVERY_OP[op]
        single = declared.api == "ops" and "k" in declared.operands and not declared.has_spaces
        cases = [build(op, k=k) for k in (-1.0, 0.0, 1.0)] if single else [build(op)]
        # k as well, since MPS holds no float64.
        rounded = [c.replace(**{n: x.float() for n, x in c.floats.items()}) for c in cases]
        with use_backend(backend):
            found = [errors(evaluate(case.on(device)), expect(case)) for case in rounded]
        value_error = max(one.pop("value") for one in found)
        worst[op] = value_error, max(max(one.values()) for one in found)
    return worst


def build(
    op: str,
    *,
    rows: int = 19,
    width: int = 13,
    columns: int = 11,
    k: float | Sequence[float] | str | None = "default",
    seed: int = 0,
) -> Case:
    """Seeded float64 inputs of ordinary size. The op table says which axes follow each size."""
    declared = EVERY_OP[op]
    if isinstance(k, str):
        k = (0.0, -1.0, 1.0) if declared.has_spaces else -1.0
    examples = Examples(declared, rows=rows, width=width, columns=columns, k=k, seed=seed)
    return Case(op, examples.arguments())


def evaluate(case: Case) -> Result:
    """The value and every gradient, on the current back end."""
    leaves = _leaves(case)
    value = case.replace(**leaves).call()
    return _with_gradients(value, leaves, _incoming(case, value))


def expect(case: Case) -> Result:
    """What `evaluate` should give: the reference in float64, on the same rounded inputs."""
    wide = case.on(torch.device("cpu"))
    wide = wide.replace(**{name: x.double() for name, x in wide.floats.items()})
    leaves = _leaves(wide)
    wide = wide.replace(**leaves)
    with use_backend("reference"):
        value = wide.call()
    projected = case.op in PROJECTED_OPS and case.arguments.get("project", True)
    if projected and case.first.dtype != torch.float64:
        k = torch.as_tensor(wide.arguments["k"], dtype=torch.float64)
        value = formulas.project(value, k, case.first.dtype)
    return _with_gradients(value, leaves, _incoming(case, value))


def errors(found: Result, expected: Result) -> dict[str, float]:
    """Each tensor's largest error, relative to its largest entry. A NaN counts as infinite."""
    return {
        name: _error(found[name], right, least_scale=1 if name == "k" else 1e-300)
        for name, right in expected.items()
    }


def _error(found: Tensor, expected: Tensor, least_scale: float) -> float:
    found, expected = (x.detach().cpu().double() for x in (found, expected))
    if found.shape != expected.shape or not (found - expected).isfinite().all():
        return math.inf
    if found.numel() == 0:
        return 0.0
    return float((found - expected).abs().max() / expected.abs().max().clamp_min(least_scale))


def _leaves(case: Case) -> dict[str, Tensor]:
    return {name: x.detach().requires_grad_() for name, x in case.floats.items()}


def _incoming(case: Case, value: Tensor) -> Tensor:
    incoming = case.incoming
    if incoming is None:
        incoming = torch.randn(value.shape, generator=torch.Generator().manual_seed(1))
    return incoming.to(case.first.dtype).to(value.device).to(value.dtype)


def _with_gradients(value: Tensor, leaves: dict[str, Tensor], incoming: Tensor) -> Result:
    gradients = torch.autograd.grad(value, list(leaves.values()), incoming)
    # Attention has an argument called `value`, whose gradient must not replace the result.
    names = ["values" if name == "value" else name for name in leaves]
    return {"value": value.detach(), **dict(zip(names, gradients, strict=True))}
