"""Losses and ranks for an embedding, whose points lie in a product of spaces."""

from .arguments import (
    Choice,
    Curvatures,
    Flag,
    Floats,
    Indices,
    Lengths,
    Offsets,
    Pairs,
    Scalar,
    Vectors,
)
from .axes import Follows
from .declaration import Function, Op

_X, _Y = Vectors("rows factors width"), Vectors("columns factors width")
_EACH_K = Curvatures("factors")

OPS = [
    Op(
        "sampled_loss",
        {
            "x": _X,
            "anchors": Indices("count", "int64", into="rows"),
            "positives": Indices("count positives_each", "int64", into="rows"),
            "negatives": Indices("count negatives_each", "int64", into="rows"),
            "k": _EACH_K,
            "scale": Scalar(example=1.5),
            "margin": Scalar(example=0.25),
            "loss": Choice(("softmax", "margin")),
            "squared": Flag(False),
        },
        "count positives_each",
        reference="embedding.sampled_loss",
        triton=("sampled_loss.forward", "sampled_loss.backward"),
        api="embedding",
        # With two points, every negative would be the positive.
        test_sizes={"rows": Follows("rows", 3), "count": Follows("rows", 2), "positives_each": 3},
        version=2,
    ),
    Op(
        "distortion",
        {
            "x": _X,
            "y": _Y,
            "lengths": Lengths("rows columns"),
            "k": _EACH_K,
            "squared": Flag(False),
        },
        "rows",
        reference="embedding.distortion",
        triton=("distortion.forward", "distortion.backward"),
        api="embedding",
    ),
    Op(
        "ranks",
        {
            "x": _X,
            "y": _Y,
            "queries": Indices("count", "int64", into="rows"),
            "targets": Indices("count", "int64", into="columns"),
            # A CSR of the rows of y that do not count for each row of x. Each entry is subtracted,
            # unless it repeats the one before it.
            "offsets": Offsets("rows+1", "int64", into="edges"),
            "excluded": Indices("edges", "int64", into="columns"),
            "k": _EACH_K,
            "bias": Floats("columns", optional=True),
        },
        "count",
        reference="embedding.ranks",
        triton=("ranks.forward", "ranks.backward"),
        api="embedding",
        function=Function(
            "ops.ranks",
            {"x": _X, "y": _Y, "pairs": Pairs("count"), "k": _EACH_K, "exclude": Pairs("edges")},
            widens=True,
        ),
        version=2,
    ),
]
