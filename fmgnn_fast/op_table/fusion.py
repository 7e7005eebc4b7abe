"""FMGNN's ops on several manifolds at once: the exchange between them, and the readout."""

from .arguments import Choice, Curvatures, Floats, Vectors
from .declaration import Op

ATTENTIONS = ("centered", "paper", "mean")

_STATE = "rows manifolds width"
_LAM = Floats("manifolds manifolds")
_EACH_K = Curvatures("manifolds")


def _tangents(shape: str) -> Vectors:
    """At the usual norm, half of them meet the sphere's limit."""
    return Vectors(shape, extent=(3.0, 3.0), usual_norm=1.0)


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
        {
            "v": _tangents("rows manifolds|1 width"),
            "lam": _LAM,
            "k": _EACH_K,
            "bias": Vectors("width", extent=(1.0, 1.0), usual_norm=0.1, optional=True),
        },
        _STATE,
        "fuse.fuse_tangent",
        reference="fusion.fuse_tangent",
        cuda=True,
    ),
    Op(
        "coreset_readout",
        {
            "v": _tangents(_STATE),
            "coreset": Vectors("landmarks width", extent=(0.5, 0.5), usual_norm=0.5, trained=False),
            "k": _EACH_K,
            "attention": Choice(ATTENTIONS),
        },
        "rows landmarks",
        reference="fusion.coreset_readout",
        triton=("readout.forward", "readout.backward"),
    ),
]
