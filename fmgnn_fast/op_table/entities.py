"""Queries, each with its own curvature, against a table of tangent vectors with biases."""

from typing import Any

from .arguments import Argument, Curvatures, Floats, Indices, Offsets, Pairs, Result, Size, Vectors
from .axes import OTHER_LIMITS
from .common import NUMBER, ROWS, VECTOR
from .declaration import Function, Op

_REACH = (2.5, 0.7)  # past the range of the series in a ball, and short of the sphere's antipode
_TABLE = Vectors("columns width", extent=_REACH)
_K = Curvatures(NUMBER)
_BIAS = Floats("columns", optional=True)
_SCORED: dict[str, Argument] = {"queries": ROWS, "table": _TABLE, "k": _K, "bias": _BIAS}
_TARGETS = Indices(NUMBER, "int64", into="columns")
_COUNT = Size(1, OTHER_LIMITS[1], example=5)
_IN_32_BITS = {"columns": (0, 2**31 - 2)}  # wider indices would make a Triton kernel spill
_EACH_LOSS = Function("ops.entity_loss", settings={"reduction": "none"}, reductions=("mean", "sum"))


def _op(name: str, arguments: dict[str, Argument], result: str, *triton: str, **more: Any) -> Op:
    reference = f"entities.{name}"
    return Op(name, arguments, result, reference=reference, triton=triton, api="embedding", **more)


def _exclusions(*, optional: bool) -> dict[str, Argument]:
    """A CSR of the entities that each query passes over, ascending. They may repeat."""
    return {
        "offsets": Offsets("rows+1", "int64", into="edges", optional=optional),
        "excluded": Indices("edges", "int64", into="columns", optional=optional),
    }


OPS = [
    _op(
        "entity_sqdist",
        {"queries": ROWS, "vectors": Vectors(VECTOR, extent=_REACH), "k": _K},
        NUMBER,
        "entities.sqdist",
        "entities.sqdist_backward",
        broadcasts=True,
    ),
    _op("entity_scores", _SCORED, "rows columns", "entities.scores", "entities.scores_backward"),
    _op(
        "entity_loss",
        _SCORED | {"targets": _TARGETS, "result": Result(NUMBER)},
        NUMBER,
        "entity_loss.forward",
        "entity_loss.backward",
        function=_EACH_LOSS,
        limits=_IN_32_BITS,
    ),
    _op(
        "sampled_entity_loss",
        _SCORED
        | {
            "targets": _TARGETS,
            "candidates": Indices("samples", "int64", into="columns"),
            "result": Result(NUMBER),
        },
        NUMBER,
        "entity_loss.sampled_forward",
        "entity_loss.sampled_backward",
        function=_EACH_LOSS,
        limits=_IN_32_BITS,
    ),
    _op(
        "entity_ranks",
        _SCORED | {"targets": _TARGETS} | _exclusions(optional=False),
        NUMBER,
        "entities.entity_ranks",
        "ranks.backward",
        function=Function(
            "ops.entity_ranks",
            _SCORED | {"targets": _TARGETS, "exclude": Pairs("edges")},
            widens=True,
        ),
    ),
    _op(
        "top_entities",
        {
            "queries": Vectors(VECTOR, differentiable=False),
            "table": Vectors("columns width", differentiable=False),
            "k": Curvatures(NUMBER, differentiable=False),
            "bias": Floats("columns", optional=True, differentiable=False),
            **_exclusions(optional=True),
            "count": _COUNT,
        },
        # By falling score, with NaN last and ties by index. Then -1, if too few remain.
        "rows count",
        "entities.top",
        result_into="columns",
        function=Function(
            "ops.top_entities", _SCORED | {"count": _COUNT, "exclude": Pairs("rows")}
        ),
    ),
]
