"""Compares a back end with the float64 reference, for `fmgnn-fast check` and for the tests."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import ops
from fmgnn_fast.backends import METHODS, OPS, use_backend
from fmgnn_fast.backends.reference import formulas, lorentz, methods
from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._methods import method

# In float32, relative to the largest entry; for the gradient in k, to 1 if that is larger.
VALUE_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4

MANIFOLD_OPS = ("fuse", "fuse_tangent", "coreset_readout")
PROJECTED_OPS = ("expmap0", "project", "mobius_add", *methods.GIVE_POINTS)

# The largest √|k| ‖v‖ of an op's first argument, in the ball and elsewhere: past every limit that
# the op applies, and short of the boundary and the poles.
_EXTENTS = {
    "expmap0": (4.0, 1.3),
    "project": (1.5, 1.5),
    "fuse": (0.99, 2.5),
    "fuse_tangent": (3.0, 3.0),
    "coreset_readout": (3.0, 3.0),
}
_POINT_EXTENTS = (0.9, 0.9)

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
        if self.op in METHODS:
            return method(self.op, **self.arguments)
        return getattr(ops, self.op)(**self.arguments)


def worst_errors(backend: str, device: torch.device) -> dict[str, tuple[float, float]]:
    """For each op, the largest error in float32 of its values and of its gradients."""
    worst = {}
    for op in (*OPS, *METHODS):
        single = op not in (*MANIFOLD_OPS, "aggregate", *METHODS)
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
    generator = torch.Generator().manual_seed(seed)
    if isinstance(k, str):
        k = (0.0, -1.0, 1.0) if op in MANIFOLD_OPS else -1.0
    k_tensor = torch.tensor(0.0 if k is None else k, dtype=torch.float64)
    in_ball, elsewhere = _EXTENTS.get(op, _POINT_EXTENTS)
    unit = k_tensor.abs().clamp_min(0.25).rsqrt()
    extent = (unit * torch.where(k_tensor < 0, in_ball, elsewhere))[..., None]
    manifolds = k_tensor.numel()

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    def vectors(*leading: int) -> Tensor:
        """In all directions, with norms spread evenly over [0, 1)."""
        normal = torch.randn(*leading, width, generator=generator, dtype=torch.float64)
        return torch.nn.functional.normalize(normal, dim=-1) * uniform(*leading, 1)

    def index_pairs() -> Tensor:
        return torch.randint(max(rows, 1), (2, 3 * rows), generator=generator)

    first = vectors(rows, *k_tensor.shape) * extent
    if op in METHODS:
        others = (vectors(rows) * extent for _ in range(methods.arity(op) - 1))
        return _method_case(op, [first, *others], k_tensor)
    if op == "aggregate":
        graph = Graph.from_edge_index(index_pairs(), rows)
        return Case(op, {"x": first, "graph": graph, "edge_weight": 2 * uniform(3 * rows) - 1})
    arguments: dict[str, Any] = {
        "v" if op in ("expmap0", "fuse_tangent", "coreset_readout") else "x": first,
        "k": None if k is None else k_tensor,
    }
    if op in ("mobius_add", "dist", "cdist"):
        arguments["y"] = vectors(columns if op == "cdist" else rows) * extent
    if op == "pair_sqdist":
        arguments["pairs"] = index_pairs()
    if op in ("fuse", "fuse_tangent"):
        arguments["lam"] = 2 * uniform(manifolds, manifolds) - 1
    if op == "fuse_tangent":
        arguments["bias"] = vectors()
    if op == "coreset_readout":
        arguments["coreset"] = vectors(columns) * unit.min() / 2
    return Case(op, arguments)


def _method_case(op: str, vectors: list[Tensor], k: Tensor) -> Case:
    if op.startswith("lorentz"):  # of the radius that a ball with this k has
        k = 1 / k.abs().clamp_min(0.25)
        points = 2 if op in ("lorentz_dist", "lorentz_logmap", "lorentz_transp") else 1
        vectors[:points] = (lorentz.project(3 * x, k) for x in vectors[:points])
    arguments: dict[str, Any] = {**dict(zip("xyz", vectors, strict=False)), "k": k}
    if op == "expmap":  # short of the sphere's antipode
        arguments["y"] = vectors[1] / 2
    if op == "mobius_scalar_mul":
        arguments["r"] = torch.tensor(-1.7, dtype=torch.float64)
    if op == "lorentz_expmap":
        arguments["to_tangent"] = True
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
        name: _error(found[name].cpu().double(), right, least_scale=1 if name == "k" else 1e-300)
        for name, right in expected.items()
    }


def _error(found: Tensor, expected: Tensor, least_scale: float) -> float:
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
