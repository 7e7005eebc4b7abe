"""The Fréchet mean of each of several sets of points."""

from .arguments import Bounded, Curvatures, Result, Vectors
from .common import VECTOR
from .declaration import Function, Op

OPS = [
    Op(
        "frechet_mean",
        {
            "x": Vectors("rows points width", extent=(0.98, 0.98)),
            "weights": Bounded("rows points", within=(0.125, 1), optional=True),
            "k": Curvatures("1", hyperbolic=True),
            "result": Result(VECTOR),
        },
        VECTOR,
        reference="frechet.frechet_mean",
        triton=("frechet.forward", "frechet.backward"),
        api="nn",
        function=Function("ops.frechet_mean"),
        serves=("ops.frechet_mean",),
        limits={"width": (1, 2**14)},  # a Triton program keeps its vectors in registers
        test_sizes={"points": 7},
        broadcasts=True,
    )
]
