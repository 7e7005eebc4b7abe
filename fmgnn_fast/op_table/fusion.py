"""FMGNN's ops on several manifolds at once: the exchange between them, and the readout."""

from .arguments import Argument, Choice, Curvatures, Edges, Floats, Vectors
from .axes import Follows
from .common import graph_arrays
from .declaration import Function, Op

ATTENTIONS = ("centered", "paper", "mean")

_STATE = "rows manifolds width"
_LAM = Floats("manifolds manifolds")
_EACH_K = Curvatures("manifolds")


def _tangents(shape: str) -> Vectors:
    """Declares tangent vectors. At the benchmarks' norm, half of them meet the sphere's limit."""
    return Vectors(shape, extent=(3.0, 3.0), usual_norm=1.0)


def _fusion(rows: str) -> dict[str, Argument]:
    return {
        "v": _tangents(f"{rows} manifolds|1 width"),
        "lam": _LAM,
        "k": _EACH_K,
        "bias": Vectors("width", extent=(1.0, 1.0), usual_norm=0.1, optional=True),
    }


def _on_a_graph(name: str, result: str, triton: tuple[str, ...] = (), mean: bool = False) -> Op:
    """`fuse_tangent` and then `aggregate`, with a mean over the manifolds or without."""
    of_function = _fusion("rows") | {"graph": Edges(weighted=True)}
    return Op(
        name,
        _fusion("sources") | graph_arrays("sources", trained=False),
        result,
        reference=f"fusion.{name}",
        triton=triton,
        api="nn",
        function=Function("ops._aggregate.fuse_aggregate", of_function, {"mean": mean}),
        test_sizes={"sources": Follows("rows")},
    )


_READOUT: dict[str, Argument] = {
    "v": _tangents(_STATE),
    "coreset": Vectors("landmarks width", extent=(0.5, 0.5), usual_norm=0.5, trained=False),
    "k": _EACH_K,
}

OPS = [
    Op(
        "fuse",
        {"x": Vectors(_STATE, extent=(0.99, 2.5)), "lam": _LAM, "k": _EACH_K},
        _STATE,
        "fuse.fuse",
        reference="fusion.fuse",
        cuda=True,
    ),
    Op(
        "fuse_tangent",
        _fusion("rows"),
        _STATE,
        "fuse.fuse_tangent",
        reference="fusion.fuse_tangent",
        cuda=True,
    ),
    _on_a_graph("fuse_aggregate", _STATE, ("fuse_aggregate.forward", "fuse_aggregate.backward")),
    _on_a_graph("fuse_aggregate_mean", "rows width", mean=True),
    Op(
        "coreset_readout",
        {**_READOUT, "attention": Choice(ATTENTIONS)},
        "rows landmarks",
        reference="fusion.coreset_readout",
        triton=("readout.forward", "readout.backward"),
        serves=("ops.coreset_pool",),
    ),
    Op(
        "coreset_logits",
        {
            **_READOUT,
            "weight": Floats("outputs landmarks"),
            "bias": Floats("outputs"),
            "attention": Choice(ATTENTIONS),
        },
        "rows outputs",
        reference="fusion.coreset_logits",
        api="nn",
        test_sizes={"outputs": 7},
    ),
]
