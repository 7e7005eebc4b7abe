"""Distances between all pairs of κ-stereographic points or chosen ones, and the nearest points."""

from .arguments import Bounded, Curvatures, Floats, Indices, Offsets, Pairs, Size, Vectors
from .axes import OTHER_LIMITS, Follows
from .common import K_OR_EUCLIDEAN, MANIFOLD, ROWS, K
from .declaration import Function, Op

_PAIRS = Indices("2 count", "int64", into="rows")
_COUNT = Size(1, OTHER_LIMITS[1], example=5)

OPS = [
    Op(
        "cdist",
        {
            "x": Vectors("batches rows width"),
            "y": Vectors("batches columns width"),
            "k": K_OR_EUCLIDEAN,
        },
        "batches rows columns",
        reference="distances.cdist",
        triton=("cdist.forward", "cdist.backward"),
        cuda=True,
        serves=("ops.product_cdist",),
        symmetric=True,
    ),
    Op(
        "pair_sqdist",
        {"x": ROWS, "pairs": _PAIRS, "k": K_OR_EUCLIDEAN},
        "count",
        reference="distances.pair_sqdist",
        triton=("pair_sqdist.forward", "pair_sqdist.backward"),
    ),
    Op(
        "pair_logmap",
        {"x": ROWS, "pairs": _PAIRS, "k": K},
        "2 count",  # the factors of x[u] and x[v] in the logarithm of x[v] at x[u]
        reference="distances.pair_logmap",
        triton=("pair_sqdist.logmap_forward", "pair_sqdist.logmap_backward"),
        api="nn",
        # A lone point's gradient is 0, which gives an error nothing to be relative to.
        test_sizes={"rows": Follows("rows", least=2)},
    ),
    Op(
        "nearest",
        {
            "x": Vectors("rows width", differentiable=False),
            "y": Vectors("columns width", differentiable=False),
            "bias": Floats("columns", optional=True, differentiable=False),
            # A CSR of the rows of y that each row of x passes over, ascending. They may repeat.
            "offsets": Offsets("rows+1", "int64", into="edges", optional=True),
            "excluded": Indices("edges", "int64", into="columns", optional=True),
            # None asks for the Euclidean distance, on either manifold.
            "k": Curvatures("1", optional=True, differentiable=False),
            "count": _COUNT,
            "manifold": MANIFOLD,
        },
        # By distance plus bias, with NaN last and ties by index. Then -1, if too few remain.
        "rows count",
        result_into="columns",
        reference="distances.nearest",
        triton=("nearest.forward",),
        function=Function(
            "ops.knn",
            {
                "x": ROWS,
                "y": Vectors("columns width"),
                "count": _COUNT,
                "k": K,
                "exclude": Pairs("rows"),
                "bias": Bounded("columns", within=(0, 1)),
            },
        ),
        serves=("lorentz.knn",),
        broadcasts=True,
    ),
]
