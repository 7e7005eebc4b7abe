"""Fused kernels for graph learning on Euclidean, hyperbolic and spherical manifolds at once."""

import importlib
from typing import Any

from fmgnn_fast import _replaced_parameters, ops  # noqa: F401  (it must see models being built)
from fmgnn_fast.backends import backend_for, use_backend
from fmgnn_fast.graph import Graph
from fmgnn_fast.ops._debug import debug

__all__ = ["Graph", "backend_for", "debug", "ops", "use_backend"]

_MODULE_OF = {
    "embed": "app.embed.fitting",
    "Embedding": "app.embed.result",
    "fit": "app.train.fitting",
    "load": "app.loading",
    "Model": "app.train.model",
    "NeighborLoader": "app.data.sampling",
}


def __getattr__(name: str) -> Any:
    # The layers load PyG and scikit-learn, which users of the ops alone should not wait for.
    if name in ("nn", "lorentz", "geoopt", "hypll", "optim"):
        return importlib.import_module(f"fmgnn_fast.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"fmgnn_fast.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
