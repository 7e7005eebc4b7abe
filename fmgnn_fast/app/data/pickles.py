"""A pickle can call whatever it can name. Here it can name nothing that acts."""

import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

_CONTAINERS = {
    "builtins.dict": dict,
    "builtins.list": list,
    "__builtin__.list": list,  # Python 2 wrote Planetoid's files
    "collections.defaultdict": defaultdict,
}
_ARRAYS = {
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "scipy.sparse.csr.csr_matrix",
    "scipy.sparse._csr.csr_matrix",
}


class _Inert:
    """Stands in for a graph or an array, and only holds the state that the pickle gives it."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        path = f"{module}.{name}"
        if path in _CONTAINERS:
            return _CONTAINERS[path]
        is_graph = module.startswith("networkx.classes.") and name in ("Graph", "NodeView")
        if is_graph or path in _ARRAYS:
            return type(name, (_Inert,), {})
        raise pickle.UnpicklingError(f"it names {path}, which is no part of a graph")


def load_inert(path: Path) -> Any:
    """Reads a pickle. Each graph or array in it becomes an object with its pickled `state`."""
    with path.open("rb") as file:
        return _InertUnpickler(file, encoding="latin1").load()
