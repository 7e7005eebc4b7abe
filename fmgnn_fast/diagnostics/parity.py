"""Compares a back end with the float64 reference, for `fmgnn-fast check` and for the tests."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import lorentz as lorentz_ops
from fmgnn_fast import ops
from fmgnn_fast.backends import use_backend
from fmgnn_fast.backends.reference import formulas, lorentz
from fmgnn_fast.diagnostics import embedding_cases
from fmgnn_fast.graph import Graph
from fmgnn_fast.op_table import EVERY_OP, SEARCHES, TABLE, declaration
from fmgnn_fast.op_table.declaration import (
    Curvatures,
    Flag,
    Floats,
    Indices,
    Number,
    Operand,
    Seed,
    Vectors,
)
from fmgnn_fast.ops import _arguments
from fmgnn_fast.ops._aggregate import diffuse
from fmgnn_fast.ops._registry import RUN
from fmgnn_fast.ops._rows import row_op

# In float32, relative to the largest entry; for the gradient in k, to 1 if that is larger.
VALUE_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4

COMPARED_OPS = tuple(name for name, op in TABLE.items() if not op.float32_only)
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
        """With every floating argument but `k` in this dtype."""
        return self.replace(**{name: x.to(dtype) for name, x in self.floats.items() if name != "k"})

    def on(self, device: torch.device) -> Case:
        movable = {n: x for n, x in self.arguments.items() if isinstance(x, Tensor | Graph)}
        return self.replace(**{name: x.to(device) for name, x in movable.items()})

    def call(self) -> Tensor:
        if self.op == "nearest":  # a wrong index shows in its distance
            return ops.knn(**self.arguments).distances
        op, rest = TABLE[self.op], dict(self.arguments)
        if op.api == "ops":
            return getattr(ops, self.op)(**rest)
        if op.api == "embedding":  # `ranks` gives float32 for a half
            return getattr(ops, self.op)(**rest).to(self.first.dtype)
        if op.api == "lorentz":
            function = getattr(lorentz_ops, self.op.removeprefix("lorentz_space_"))
            if function is lorentz_ops.contrastive_loss:
                rest["reduction"] = "none"
            return function(**rest)
        if self.op == "diffuse":
            return diffuse(**rest)
        if not op.formula:
            if "k" in rest:
                rest["k"] = _arguments.curvature(rest["k"], self.first)
            return RUN[self.op](*rest.values())
        vectors = [rest.pop(name) for name in op.vectors]
        return row_op(self.op, *vectors, **rest)


def worst_errors(backend: str, device: torch.device) -> dict[str, tuple[float, float]]:
    """For each op, the largest error in float32 of its values and of its gradients."""
    worst = {}
    for op in (*COMPARED_OPS, *SEARCHES):
        single = EVERY_OP[op].api == "ops" and op not in (*MANIFOLD_OPS, "aggregate")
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
    """Seeded float64 inputs of ordinary size. `columns` counts the landmarks, or `cdist`'s y."""
    declared, generator = EVERY_OP[op], torch.Generator().manual_seed(seed)
    if isinstance(k, str):
        k = (0.0, -1.0, 1.0) if declared.has_manifolds or declared.api == "embedding" else -1.0
    curvature = torch.tensor(0.0 if k is None else k, dtype=torch.float64)
    if getattr(declared.operands.get("k"), "hyperbolic", False):
        curvature = -curvature.abs()
    radius_square = 1 / curvature.abs().clamp_min(0.25)
    sizes = {"rows": rows, "width": width, "manifolds": curvature.numel(), "count": 3 * rows}
    sizes |= {"columns": columns, "landmarks": columns, "copies": 3, "entries": width}
    if op == "pair_logmap" and rows == 1:  # a lone point's gradient is 0, so it has no scale
        sizes["rows"] = 2
    numbers = {n: a.example for n, a in declared.options.items() if isinstance(a, Number)}

    def shape_of(operand: Operand) -> list[int]:
        return [sizes[a.name] if a.name else a.extra for a in operand.axes if a.name != "batches"]

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    def vectors(*leading: int) -> Tensor:
        """In all directions, with norms spread evenly over [0, 1)."""
        normal = torch.randn(*leading, width, generator=generator, dtype=torch.float64)
        return torch.nn.functional.normalize(normal, dim=-1) * uniform(*leading, 1)

    def points(operand: Vectors) -> Tensor:
        extent = radius_square.sqrt() * torch.where(curvature < 0, *operand.extent)
        # A vector that all manifolds share is sized for the smallest.
        scale = extent[:, None] if "manifolds" in operand.shape else extent.min()
        x = vectors(*shape_of(operand)[:-1]) * scale
        return lorentz.project(3 * x, radius_square) if operand.on_hyperboloid else x

    if op in (
        "aggregate",
        "diffuse",
    ):  # their functions take a Graph in place of the arrays
        x = 0.9 * vectors(rows)
        edges = torch.randint(max(rows, 1), (2, 3 * rows), generator=generator)
        weights = 2 * uniform(3 * rows) - 1
        if op == "diffuse":
            graph = Graph.from_edge_index(edges, rows, weights.float())
            return Case(op, {"x": x, "graph": graph, **numbers})
        return Case(
            op, {"x": x, "graph": Graph.from_edge_index(edges, rows), "edge_weight": weights}
        )
    if declared.api == "embedding":

        def in_product(count: int) -> Tensor:
            return 0.9 * vectors(count, *curvature.shape) * radius_square.sqrt()[..., None]

        inputs = in_product, curvature, rows, columns, generator
        return Case(op, embedding_cases.arguments_of(op, *inputs))
    if op == "plane_logits":  # whose products are those of its points
        radius = radius_square.sqrt()
        x, normals = 0.9 * radius * vectors(rows), 2 * vectors(columns)
        of_planes = {"sizes": normals.square().sum(1), "offsets": radius * (uniform(columns) - 0.5)}
        return Case(
            op, {"x": x, "products": x @ normals.T, **of_planes, "k": curvature, "planes": "hnn"}
        )
    if op == "nearest":  # whose function takes pairs in place of the CSR
        x, y = (0.9 * radius_square.sqrt() * vectors(count) for count in (rows, columns))
        exclude = torch.stack([torch.arange(rows), torch.arange(rows) % columns])
        options = {"k": curvature, "exclude": exclude, "bias": uniform(columns)}
        return Case(op, {"x": x, "y": y, **numbers, **options})
    arguments: dict[str, Any] = {}
    for name, argument in declared.arguments.items():
        match argument:
            case Vectors():
                arguments[name] = points(argument)
            case declaration.Result():
                continue
            case Floats():
                arguments[name] = 2 * uniform(*shape_of(argument)) - 1
            case Indices():
                size = max(sizes[argument.into], 1)
                arguments[name] = torch.randint(size, shape_of(argument), generator=generator)
            case Curvatures():
                given = radius_square if argument.squared_radius else curvature
                arguments[name] = None if k is None else given
                arguments |= {n: curvature.new_tensor(x) for n, x in argument.followed_by.items()}
            case Seed():
                arguments[name] = torch.randint(2**32, shape_of(argument), generator=generator)
            case Number():
                arguments[name] = numbers[name]
            case Flag():  # a flag turns on a further step, which should be compared too
                arguments[name] = True
    return Case(op, arguments)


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
    return {"value": value.detach(), **dict(zip(leaves, gradients, strict=True))}
