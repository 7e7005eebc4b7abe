"""The ops of `fmgnn_fast.lorentz`, on the hyperboloid's space coordinates."""

from typing import Any

from .arguments import Argument, Choice, Curvatures, Flag, Floats, Result, Scalar, Seed, Vectors
from .axes import BY_ROW, Follows
from .common import FRACTION, LORENTZ_POINTS, NUMBER, ROWS, VECTOR
from .declaration import Function, Op

_FAR = Vectors(VECTOR, extent=(4.0, 4.0))
_K, _ONE_K = Curvatures(BY_ROW, hyperbolic=True), Curvatures("1", hyperbolic=True)

SCORES = ("distance", "squared_distance", "minkowski")
_HEADS = Follows("manifolds", least=3)
_ATTENDED = {
    "query": Vectors("batches heads rows width", extent=_FAR.extent),
    "key": Vectors("batches heads columns width", extent=_FAR.extent),
    "value": Vectors("batches heads columns value_width", extent=_FAR.extent),
}


def _row_op(
    name: str, arguments: dict[str, Argument], result: str, api: str = "lorentz", **more: Any
) -> Op:
    function = Function(f"lorentz.{name}") if api == "lorentz" else None
    formula = f"lorentz_space.{name}"
    return Op(
        f"lorentz_space_{name}", arguments, result, formula, api=api, function=function, **more
    )


OPS = [
    _row_op("expmap0", {"v": _FAR, "k": _K}, VECTOR),
    _row_op("logmap0", {"x": _FAR, "k": _K}, VECTOR),
    _row_op("to_ball", {"x": _FAR, "k": _K}, VECTOR, projected=True),
    _row_op("from_ball", {"x": ROWS, "k": _K}, VECTOR),
    _row_op("translate", {"x": _FAR, "y": _FAR, "k": _K}, VECTOR),
    _row_op("dist", {"x": _FAR, "y": _FAR, "k": _K}, NUMBER),
    _row_op("exterior_angle", {"x": _FAR, "y": _FAR, "k": _K}, NUMBER),
    _row_op(
        "half_aperture",
        {"x": _FAR, "k": _K, "min_radius": Scalar(BY_ROW, example=0.3)},
        NUMBER,
        version=2,
    ),
    _row_op(
        "residual",
        {"x": _FAR, "y": _FAR, "k": _K, "weight": Scalar(BY_ROW, example=0.7)},
        VECTOR,
        version=2,
    ),
    _row_op("rise", {"x": _FAR, "k": _K}, NUMBER, api="nn", serves=("lorentz.with_time",)),
    _row_op(
        "normalize",
        # The squared length of a sum x is taken as at least r times that of its time.
        {"x": LORENTZ_POINTS, "k": _K, "r": Scalar(BY_ROW, example=0.25)},
        VECTOR,
        api="nn",
        serves=("lorentz.centroid",),
        version=2,
    ),
    Op(
        "lorentz_space_cdist",
        {
            "x": Vectors("batches rows width", extent=_FAR.extent),
            "y": Vectors("batches columns width", extent=_FAR.extent),
            "k": _ONE_K,
        },
        "batches rows columns",
        reference="distances.lorentz_cdist",
        triton=("cdist.lorentz_forward", "cdist.lorentz_backward"),
        api="lorentz",
        function=Function("lorentz.cdist"),
        symmetric=True,
    ),
    Op(
        "lorentz_space_contrastive_loss",
        {
            "x": _FAR,
            "y": _FAR,
            "k": _ONE_K,
            "scale": Scalar(example=2.5),
            "result": Result("rows 2"),
        },
        "rows 2",
        reference="distances.contrastive_loss",
        triton=("contrastive.forward", "contrastive.backward"),
        api="lorentz",
        function=Function(
            "lorentz.contrastive_loss",
            settings={"reduction": "none"},
            reductions=("mean",),
            takes_group=True,
        ),
        coupled=("rows",),
        version=2,
    ),
    Op(
        "lorentz_space_attention",
        _ATTENDED
        | {
            "k": Curvatures("batches heads", hyperbolic=True),
            "scale": Scalar("batches heads", example=1.5),
            # It is added to the logits.
            "mask": Floats("batches|1 heads|1 rows|1 columns", optional=True),
            # Dropout's positions count the entries of [batches, heads, columns, rows].
            "seed": Seed("2", optional=True),
            "result": Result("batches heads rows value_width"),
            "score": Choice(SCORES),
            "is_causal": Flag(False, counts="rows"),
            "rate": FRACTION,
        },
        "batches heads rows value_width",
        reference="attention.attention",
        triton=("attention.forward", "attention.backward"),
        api="lorentz",
        function=Function(
            "lorentz.attention",
            _ATTENDED
            | {"k": _ONE_K, "scale": Scalar(example=1.5), "attn_mask": Floats("rows columns")},
            settings={"score": "distance"},
            renamed={"mask": "attn_mask", "seed": "dropout_p"},
        ),
        limits=dict.fromkeys(("width", "value_width"), (1, 2**13))
        | dict.fromkeys(("rows", "columns"), (0, 2**29)),
        test_sizes={
            "heads": _HEADS,
            "value_width": Follows("width"),
            "batches_or_1": 0,
            "heads_or_1": _HEADS,
            "rows_or_1": Follows("rows"),
        },
    ),
]
