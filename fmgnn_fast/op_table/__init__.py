"""The table that declares every op, once.

An op's schema, checks, C++ bindings, test inputs, sanitizer case and benchmark row follow from its
entry. The C++ build reads the table too, so this package imports only the standard library.
Released names and schemas never change, since exported programs hold them.
"""

from typing import NamedTuple

from .declaration import (
    OTHER_LIMITS,
    Absent,
    Argument,
    Choice,
    Curvatures,
    EdgeWeights,
    Flag,
    Floats,
    Indices,
    Lengths,
    Number,
    Offsets,
    Op,
    Result,
    Seed,
    Size,
    Vectors,
)

ATTENTIONS = ("centered", "paper", "mean")

_WITH_CUDA = ("cpu", "triton", "cuda")

_VECTOR, _NUMBER, _STATE = "rows width", "rows", "rows manifolds width"
_ROWS = Vectors(_VECTOR)
_LORENTZ_POINTS = Vectors(_VECTOR, on_hyperboloid=True)
_LAM = Floats("manifolds manifolds")
_K = Curvatures("1")
_K_OR_EUCLIDEAN = Curvatures("1", optional=True)
_EACH_K = Curvatures("manifolds")
_LORENTZ_K = Curvatures("1", squared_radius=True)
_MANIFOLD = Choice(("stereographic", "lorentz"))

_PUBLIC = [
    Op(
        "expmap0",
        {"v": Vectors(_VECTOR, extent=(4.0, 1.3)), "k": _K},
        _VECTOR,
        "point_ops.expmap0",
        backends=_WITH_CUDA,
        projected=True,
    ),
    Op("logmap0", {"x": _ROWS, "k": _K}, _VECTOR, "point_ops.logmap0", backends=_WITH_CUDA),
    Op(
        "project",
        {"x": Vectors(_VECTOR, extent=(1.5, 1.5)), "k": _K},
        _VECTOR,
        "point_ops.project",
        backends=_WITH_CUDA,
        projected=True,
    ),
    Op(
        "mobius_add",
        {"x": _ROWS, "y": _ROWS, "k": _K},
        _VECTOR,
        "point_ops.mobius_add",
        backends=_WITH_CUDA,
        projected=True,
    ),
    Op(
        "dist",
        {"x": _ROWS, "y": _ROWS, "k": _K_OR_EUCLIDEAN},
        _NUMBER,
        "point_ops.dist",
        backends=_WITH_CUDA,
    ),
    Op(
        "cdist",
        {
            "x": Vectors("batches rows width"),
            "y": Vectors("batches columns width"),
            "k": _K_OR_EUCLIDEAN,
        },
        "batches rows columns",
        backends=_WITH_CUDA,
    ),
    Op(
        "pair_sqdist",
        {"x": _ROWS, "pairs": Indices("2 count", "int64", into="rows"), "k": _K_OR_EUCLIDEAN},
        "count",
    ),
    Op(
        "fuse",
        {"x": Vectors(_STATE, extent=(0.99, 2.5)), "lam": _LAM, "k": _EACH_K},
        _STATE,
        "fuse.fuse",
        backends=_WITH_CUDA,
    ),
    Op(
        "fuse_tangent",
        {
            "v": Vectors("rows manifolds|1 width", extent=(3.0, 3.0)),
            "lam": _LAM,
            "k": _EACH_K,
            "bias": Vectors("width", extent=(1.0, 1.0), optional=True),
        },
        _STATE,
        "fuse.fuse_tangent",
        backends=_WITH_CUDA,
    ),
    Op(
        "aggregate",
        {
            "x": Floats("sources features"),
            # The CSR of incoming edges, then that of outgoing ones for the gradient in x.
            "weights": EdgeWeights("edges"),
            "offsets": Offsets("rows+1", "int64", into="edges"),
            "neighbors": Indices("edges", "int32", into="sources"),
            "out_weights": EdgeWeights("edges", differentiable=False, backward_only=True),
            "out_offsets": Offsets("sources+1", "int64", into="edges", backward_only=True),
            "out_neighbors": Indices("edges", "int32", into="rows", backward_only=True),
        },
        "rows features",
        bilinear=True,
    ),
    Op(
        "coreset_readout",
        {
            "v": Vectors(_STATE, extent=(3.0, 3.0)),
            "coreset": Vectors("landmarks width", extent=(0.5, 0.5)),
            "k": _EACH_K,
            "attention": Choice(ATTENTIONS),
        },
        "rows landmarks",
    ),
]


def _of_geoopt(
    name: str,
    vectors: list[Vectors],
    result: str,
    formula: str,
    k: Curvatures = _K,
    *,
    projected: bool = False,
) -> Op:
    """These were released with one schema for all. A new op declares just what it takes."""
    schema = "Tensor x, Tensor? y, Tensor? z, Tensor k, bool project, bool to_tangent"
    arguments: dict[str, Argument] = {"x": Absent(), "y": Absent(), "z": Absent()}
    arguments.update(zip("xyz", vectors, strict=False))
    arguments |= {"k": k, "project": Flag(True), "to_tangent": Flag(False)}
    return Op(name, arguments, result, formula, api="geoopt", projected=projected, schema=schema)


_SHORT_STEPS = Vectors(_VECTOR, extent=(0.45, 0.45))  # they end short of the sphere's antipode
_K_AND_R = Curvatures("2", followed_by={"r": -1.7})
_X, _V = _LORENTZ_POINTS, _ROWS

_GEOOPT = [
    _of_geoopt("mobius_sum", [_ROWS] * 2, _VECTOR, "point_ops.mobius_add", projected=True),
    _of_geoopt("expmap", [_ROWS, _SHORT_STEPS], _VECTOR, "stereographic.expmap", projected=True),
    _of_geoopt("logmap", [_ROWS] * 2, _VECTOR, "stereographic.logmap"),
    _of_geoopt("transp", [_ROWS] * 3, _VECTOR, "stereographic.transp"),
    _of_geoopt("transp0", [_ROWS] * 2, _VECTOR, "stereographic.transp0"),
    _of_geoopt("egrad2rgrad", [_ROWS] * 2, _VECTOR, "stereographic.egrad2rgrad"),
    _of_geoopt("inner", [_ROWS] * 3, _NUMBER, "stereographic.inner"),
    _of_geoopt("retr", [_ROWS] * 2, _VECTOR, "stereographic.retr", projected=True),
    _of_geoopt(
        "mobius_scalar_mul",
        [_ROWS],
        _VECTOR,
        "stereographic.mobius_scalar_mul",
        _K_AND_R,
        projected=True,
    ),
    _of_geoopt("lorentz_inner", [_X, _V], _NUMBER, "lorentz.inner", _LORENTZ_K),
    _of_geoopt("lorentz_project", [_X], _VECTOR, "lorentz.project", _LORENTZ_K),
    _of_geoopt("lorentz_egrad2rgrad", [_X, _V], _VECTOR, "lorentz.egrad2rgrad", _LORENTZ_K),
    _of_geoopt("lorentz_expmap", [_X, _V], _VECTOR, "lorentz.expmap", _LORENTZ_K),
    _of_geoopt("lorentz_dist", [_X, _X], _NUMBER, "lorentz.dist", _LORENTZ_K),
    _of_geoopt("lorentz_logmap", [_X, _X], _VECTOR, "lorentz.logmap", _LORENTZ_K),
    _of_geoopt("lorentz_transp", [_X, _X, _V], _VECTOR, "lorentz.transp", _LORENTZ_K),
    Op("lorentz_dist0", {"x": _X, "k": _LORENTZ_K}, _NUMBER, "lorentz.dist0", api="geoopt"),
]

_FAR = Vectors(_VECTOR, extent=(4.0, 4.0))
_NEGATIVE_K = Curvatures("1", hyperbolic=True)


def _k_and(**scalar: float) -> Curvatures:
    return Curvatures("2", hyperbolic=True, followed_by=scalar)


def _of_lorentz(
    name: str,
    arguments: dict[str, Argument],
    result: str,
    api: str = "lorentz",
    projected: bool = False,
) -> Op:
    """A row op on the hyperboloid's space coordinates."""
    formula = f"lorentz_space.{name}"
    return Op(f"lorentz_space_{name}", arguments, result, formula, api=api, projected=projected)


_LORENTZ = [
    _of_lorentz("expmap0", {"v": _FAR, "k": _NEGATIVE_K}, _VECTOR),
    _of_lorentz("logmap0", {"x": _FAR, "k": _NEGATIVE_K}, _VECTOR),
    _of_lorentz("to_ball", {"x": _FAR, "k": _NEGATIVE_K}, _VECTOR, projected=True),
    _of_lorentz("from_ball", {"x": _ROWS, "k": _NEGATIVE_K}, _VECTOR),
    _of_lorentz("translate", {"x": _FAR, "y": _FAR, "k": _NEGATIVE_K}, _VECTOR),
    _of_lorentz("dist", {"x": _FAR, "y": _FAR, "k": _NEGATIVE_K}, _NUMBER),
    _of_lorentz("exterior_angle", {"x": _FAR, "y": _FAR, "k": _NEGATIVE_K}, _NUMBER),
    _of_lorentz("half_aperture", {"x": _FAR, "k": _k_and(min_radius=0.3)}, _NUMBER),
    _of_lorentz("residual", {"x": _FAR, "y": _FAR, "k": _k_and(weight=0.7)}, _VECTOR),
    _of_lorentz("rise", {"x": _FAR, "k": _NEGATIVE_K}, _NUMBER, api="nn"),
    _of_lorentz("normalize", {"x": _LORENTZ_POINTS, "k": _k_and(r=0.25)}, _VECTOR, api="nn"),
    Op(
        "lorentz_space_cdist",
        {
            "x": Vectors("batches rows width", extent=_FAR.extent),
            "y": Vectors("batches columns width", extent=_FAR.extent),
            "k": _NEGATIVE_K,
        },
        "batches rows columns",
        api="lorentz",
    ),
    Op(
        "lorentz_space_contrastive_loss",
        {"x": _FAR, "y": _FAR, "k": _k_and(scale=2.5), "result": Result("rows 2")},
        "rows 2",
        api="lorentz",
    ),
]

_RATE = Number(0.0, 1.0, example=0.3)

_OF_LAYERS = [
    Op(
        "dropout",
        # The copies in a row share one mask.
        {"x": Floats("rows copies entries"), "seed": Seed("2"), "rate": _RATE},
        "rows copies entries",
        api="nn",
        bilinear=True,
    ),
    Op(
        "dropout_linear",
        {
            "x": Floats("rows copies width"),
            "weight": Floats("outputs width"),
            "seed": Seed("2"),
            "rate": _RATE,
            "relu": Flag(False),
        },
        "rows copies outputs",
        backends=("cpu",),
        api="nn",
        float32_only=True,
    ),
    Op(
        "diffuse",
        {
            "x": Floats("rows features"),
            # As for `aggregate`, but the graph is square and its weights are constant.
            "weights": EdgeWeights("edges", differentiable=False),
            "offsets": Offsets("rows+1", "int64", into="edges"),
            "neighbors": Indices("edges", "int32", into="rows"),
            "out_weights": EdgeWeights("edges", differentiable=False, backward_only=True),
            "out_offsets": Offsets("rows+1", "int64", into="edges", backward_only=True),
            "out_neighbors": Indices("edges", "int32", into="rows", backward_only=True),
            "hops": Number(1, 10_000, example=3),
            "self_weight": _RATE,
        },
        "rows features",
        api="nn",
        bilinear=True,
    ),
    Op(
        "linear",
        {"x": Floats("rows width"), "weight": Floats("outputs width"), "relu": Flag(False)},
        "rows outputs",
        backends=("cpu",),
        api="nn",
        float32_only=True,
    ),
    Op(
        "plane_logits",
        {
            "x": _ROWS,
            "products": Floats("rows columns"),  # of x with the normals
            # For "ganea" each plane's scale and β; else its normal's square and its offset.
            "sizes": Lengths("columns"),
            "offsets": Floats("columns"),
            "k": _K,
            "planes": Choice(("hnn", "ganea", "lorentz")),
        },
        "rows columns",
        api="nn",
    ),
    Op(
        "logits_to_point",
        {"v": Vectors(_VECTOR, extent=(12.0, 1.3)), "k": _K},
        _VECTOR,
        api="nn",
        projected=True,
    ),
    Op("conformal_factor", {"x": _ROWS, "k": _K}, _NUMBER, "midpoint.conformal_factor", api="nn"),
    Op(
        "midpoint_from_sum",
        {"x": _LORENTZ_POINTS, "k": _K, "project": Flag(True)},
        _VECTOR,
        "midpoint.from_sum",
        api="nn",
        projected=True,
    ),
    Op(
        "pair_logmap",
        {"x": _ROWS, "pairs": Indices("2 count", "int64", into="rows"), "k": _K},
        "2 count",  # the factors of x[u] and x[v] in the logarithm of x[v] at x[u]
        api="nn",
    ),
]

_EMBEDDING = [
    Op(
        "sampled_loss",
        {
            "x": Vectors("rows factors width"),
            "anchors": Indices("count", "int64", into="rows"),
            "positives": Indices("count positives_each", "int64", into="rows"),
            "negatives": Indices("count negatives_each", "int64", into="rows"),
            "k": Curvatures("factors+2"),  # followed by the scale and the margin
            "loss": Choice(("softmax", "margin")),
            "squared": Flag(False),
        },
        "count positives_each",
        api="embedding",
    ),
    Op(
        "distortion",
        {
            "x": Vectors("rows factors width"),
            "y": Vectors("columns factors width"),
            "lengths": Lengths("rows columns"),
            "k": Curvatures("factors"),
            "squared": Flag(False),
        },
        "rows",
        api="embedding",
    ),
    Op(
        "ranks",
        {
            "x": Vectors("rows factors width"),
            "y": Vectors("columns factors width"),
            "queries": Indices("count", "int64", into="rows"),
            "targets": Indices("count", "int64", into="columns"),
            # A CSR of the rows of y that do not count for each row of x. Each entry is subtracted,
            # unless it repeats the one before it.
            "offsets": Offsets("rows+1", "int64", into="edges"),
            "excluded": Indices("edges", "int64", into="columns"),
            "k": Curvatures("factors"),
        },
        "count",
        api="embedding",
    ),
]

TABLE = {op.name: op for op in (*_PUBLIC, *_GEOOPT, *_LORENTZ, *_EMBEDDING, *_OF_LAYERS)}


class StepRates(NamedTuple):
    """The `rates` of `riemannian_step`, in their order. docs/optim.md has the formulas."""

    weight_decay: float
    momentum_decay: float
    momentum_gain: float
    step_size: float
    square_decay: float = 0.0
    square_correction: float = 1.0
    eps: float = 0.0


def _state(shape: str, optional: bool = True) -> Floats:
    return Floats(shape, optional=optional, differentiable=False, updated=True)


# These work in place and have no gradient, so they stand apart from the ops that autograd knows.
UPDATES = {
    "riemannian_step": Op(
        "riemannian_step",
        {
            "x": _state("rows width", optional=False),
            "gradient": Floats("count width", differentiable=False),
            "indices": Indices("count", "int64", into="rows", optional=True),
            "momentum": _state("rows width"),
            "mean_square": _state("rows 1"),
            "max_square": _state("rows 1"),
            "k": Curvatures("1", differentiable=False),
            "rates": Curvatures(str(len(StepRates._fields)), differentiable=False),
            "manifold": _MANIFOLD,
            "nesterov": Flag(False),
        },
        "",
        api="optim",
    )
}

# These give indices, so they have no gradient either.
SEARCHES = {
    "nearest": Op(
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
            "count": Size(1, OTHER_LIMITS[1], example=5),
            "manifold": _MANIFOLD,
        },
        # By distance plus bias, with NaN last and ties by index. Then -1, if too few remain.
        "rows count",
        result_into="columns",
    )
}
EVERY_OP = TABLE | UPDATES | SEARCHES
