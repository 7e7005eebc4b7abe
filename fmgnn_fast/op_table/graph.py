"""Weighted sums over the edges of a graph."""

from .arguments import Argument, Edges, Floats, Number
from .axes import Follows
from .common import FRACTION, ROWS, graph_arrays
from .declaration import Function, Op

_TEST_SIZES = {"sources": Follows("rows"), "features": Follows("width")}
_DIFFUSION: dict[str, Argument] = {"hops": Number(1, 10_000, example=3), "self_weight": FRACTION}

OPS = [
    Op(
        "aggregate",
        {"x": Floats("sources features"), **graph_arrays("sources", trained=True)},
        "rows features",
        reference="graph.aggregate",
        triton=("aggregate.forward", "aggregate.backward"),
        function=Function(
            "ops.aggregate", {"x": ROWS, "graph": Edges(), "edge_weight": Floats("edges")}
        ),
        test_sizes=_TEST_SIZES,
        bilinear=True,
        version=2,
    ),
    Op(
        "diffuse",
        {"x": Floats("rows features"), **graph_arrays("rows", trained=False), **_DIFFUSION},
        "rows features",
        reference="graph.diffuse",
        triton=("aggregate.diffuse", "aggregate.diffuse_backward"),
        api="nn",
        function=Function(
            "ops._aggregate.diffuse", {"x": ROWS, "graph": Edges(weighted=True), **_DIFFUSION}
        ),
        test_sizes=_TEST_SIZES,
        bilinear=True,
        version=2,
    ),
]
