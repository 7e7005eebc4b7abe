"""The layers' dense product and dropout."""

from .arguments import Flag, Floats, Seed
from .axes import Follows
from .common import FRACTION
from .declaration import Op

_WEIGHT = Floats("outputs width")
_RELU = Flag(False, tested_on=True)

OPS = [
    Op(
        "linear",
        {"x": Floats("rows width"), "weight": _WEIGHT, "relu": _RELU},
        "rows outputs",
        reference="dense.linear",
        api="nn",
    ),
    Op(
        "dropout",
        # The copies in a row share one mask.
        {"x": Floats("rows copies entries"), "seed": Seed("2"), "rate": FRACTION},
        "rows copies entries",
        reference="dense.dropout",
        triton=("dropout.forward", "dropout.backward"),
        api="nn",
        test_sizes={"copies": 3, "entries": Follows("width")},
        bilinear=True,
    ),
    Op(
        "dropout_linear",
        {
            "x": Floats("rows copies width"),
            "weight": _WEIGHT,
            "seed": Seed("2"),
            "rate": FRACTION,
            "relu": _RELU,
        },
        "rows copies outputs",
        reference="dense.dropout_linear",
        api="nn",
        test_sizes={"copies": 3},
    ),
]
