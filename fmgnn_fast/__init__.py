"""Fused kernels for graph learning on Euclidean, hyperbolic and spherical manifolds at once."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from fmgnn_fast import _replaced_parameters, ops  # noqa: F401  (it must see models being built)
from fmgnn_fast._dependencies import import_part
from fmgnn_fast.backends import backend_for, use_backend
from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._debug import debug

__version__ = "0.2.0"
__all__ = ["Graph", "backend_for", "debug", "ops", "use_backend"]

# The other names load on first use, so that users of the ops neither need PyG nor wait for it.
# Each of these modules stands with the package that it cannot load without.
_PACKAGE_FOR = {
    "geoopt": "geoopt",
    "hypll": "hypll",
    "limits": "torch",
    "lorentz": "torch",
    "nn": "torch_geometric",
    "optim": "torch",
}
_MODULE_OF = {
    "embed": "app.embed.fitting",
    "Embedding": "app.embed.result",
    "fit": "app.train.fitting",
    "Index": "index._index",
    "load": "app.loading",
    "Model": "app.train.model",
    "NeighborLoader": "app.data.sampling",
    "profile": "diagnostics.profiling",
    "TripleEmbedding": "app.embed.triples.result",
}

if TYPE_CHECKING:
    from fmgnn_fast import geoopt as geoopt
    from fmgnn_fast import hypll as hypll
    from fmgnn_fast import limits as limits
    from fmgnn_fast import lorentz as lorentz
    from fmgnn_fast import nn as nn
    from fmgnn_fast import optim as optim
    from fmgnn_fast.app.data.sampling import NeighborLoader as NeighborLoader
    from fmgnn_fast.app.embed.fitting import embed as embed
    from fmgnn_fast.app.embed.result import Embedding as Embedding
    from fmgnn_fast.app.embed.triples.result import TripleEmbedding as TripleEmbedding
    from fmgnn_fast.app.loading import load as load
    from fmgnn_fast.app.train.fitting import fit as fit
    from fmgnn_fast.app.train.model import Model as Model
    from fmgnn_fast.diagnostics.profiling import profile as profile
    from fmgnn_fast.index._index import Index as Index

    _C: Any  # the compiled kernels
else:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> Any:
        if name in _PACKAGE_FOR:
            return importlib.import_module(f"fmgnn_fast.{name}")
        if name in _MODULE_OF:
            return getattr(import_part(_MODULE_OF[name], f"fmgnn_fast.{name}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    # `help` loads every name that is listed, so those that cannot load are left out.
    needs = _PACKAGE_FOR | {
        name: "torch_geometric" if module.startswith("app.") else "torch"
        for name, module in _MODULE_OF.items()
    }
    needs["Index"] = "usearch"
    lazy = (name for name, package in needs.items() if importlib.util.find_spec(package))
    return sorted({*globals(), *lazy})
