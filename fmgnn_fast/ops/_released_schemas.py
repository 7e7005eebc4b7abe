"""The migration of exported programs: runs the schemas that releases had on today's ops.

A program names an op's `default` overload, and holds the arguments that it took then. Those ops
had their scalars at the end of `k`, geoopt's methods all shared one schema, a graph had no
order of its nodes, and `ranks` had no bias. `logits_to_point` was the second half of `plane_point`.
"""

from typing import Any

import torch
from torch import Tensor

from fmgnn_fast.backends.reference.planes import point_like
from fmgnn_fast.op_table import TABLE, Op
from fmgnn_fast.ops._derivatives import differentiate

_METHODS = (
    "mobius_sum expmap logmap transp transp0 egrad2rgrad inner retr mobius_scalar_mul "
    "lorentz_inner lorentz_project lorentz_egrad2rgrad lorentz_expmap lorentz_dist lorentz_logmap "
    "lorentz_transp"
)
_GRAPH = (
    "Tensor x, Tensor weights, Tensor offsets, Tensor neighbors, Tensor out_weights, "
    "Tensor out_offsets, Tensor out_neighbors"
)
RELEASED = {
    "aggregate": _GRAPH,
    "diffuse": f"{_GRAPH}, int hops, float self_weight",
    **dict.fromkeys(
        _METHODS.split(), "Tensor x, Tensor? y, Tensor? z, Tensor k, bool project, bool to_tangent"
    ),
    "lorentz_space_half_aperture": "Tensor x, Tensor k",
    "lorentz_space_normalize": "Tensor x, Tensor k",
    "lorentz_space_residual": "Tensor x, Tensor y, Tensor k",
    "lorentz_space_contrastive_loss": "Tensor x, Tensor y, Tensor k, Tensor? result",
    "ranks": (
        "Tensor x, Tensor y, Tensor queries, Tensor targets, Tensor offsets, Tensor excluded, "
        "Tensor k"
    ),
    "sampled_loss": (
        "Tensor x, Tensor anchors, Tensor positives, Tensor negatives, Tensor k, str loss, "
        "bool squared"
    ),
}


def register(library: torch.library.Library) -> None:
    for name, schema in RELEASED.items():
        _register(library, TABLE[name], schema)

    def to_point(v: Tensor, k: Tensor) -> Tensor:
        return point_like(v, v, k)

    _define(
        library,
        "logits_to_point",
        "Tensor v, Tensor k",
        lambda backend, *args: to_point(*args),
        lambda backend, grad, needs, *args: list(differentiate(to_point, grad, needs, args)),
    )


def _register(library: torch.library.Library, op: Op, schema: str) -> None:
    names = [argument.split()[1] for argument in schema.split(", ")]
    count, backward_name = len(op.scalars), f"{op.name}_backward"

    def run_today(name: str, leading: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
        given = dict(zip(names, args, strict=True))
        if count:
            k, *scalars = given["k"].tensor_split(list(range(-count, 0)))
            given.update(zip(op.scalars, scalars, strict=True), k=k)
        overload = getattr(getattr(torch.ops.fmgnn_fast, name), op.overload)
        return overload(*leading, *(given.get(argument) for argument in op.arguments))

    def forward(backend: str, *args: Any) -> Tensor:
        return run_today(op.name, (backend,), args)

    def backward(backend: str, grad: Tensor, needs: list[bool], *args: Any) -> list[Tensor]:
        needed = dict(zip(names, needs, strict=True))
        needs = [needed.get("k" if name in op.scalars else name, False) for name in op.arguments]
        found = run_today(backward_name, (backend, grad, needs), args)
        if not (count and needed["k"]):
            return found
        return [*found[: -count - 1], torch.cat(found[-count - 1 :])]

    _define(library, op.name, schema, forward, backward)


def _define(
    library: torch.library.Library, name: str, schema: str, forward: Any, backward: Any
) -> None:
    library.define(f"{name}(str backend, {schema}) -> Tensor")
    library.define(f"{name}_backward(str backend, Tensor grad, bool[] needs, {schema}) -> Tensor[]")
    library.impl(name, forward, "CompositeImplicitAutograd")
    library.impl(f"{name}_backward", backward, "CompositeImplicitAutograd")
