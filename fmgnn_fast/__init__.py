"""Fused kernels for graph learning on Euclidean, hyperbolic and spherical manifolds at once."""

import importlib
from types import ModuleType

from fmgnn_fast import ops
from fmgnn_fast.backends import backend_for, use_backend
from fmgnn_fast.graph import Graph

__all__ = ["Graph", "backend_for", "ops", "use_backend"]


def __getattr__(name: str) -> ModuleType:
    # The layers load PyG and scikit-learn, which users of the ops alone should not wait for.
    if name == "nn":
        return importlib.import_module("fmgnn_fast.nn")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
