"""HypLL on the kernels: change the imports, and keep the model and its checkpoints."""

try:
    import hypll as _hypll  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fmgnn_fast.hypll needs HypLL: install the extra, fmgnn-fast[hypll]", name="hypll"
    ) from error

from fmgnn_fast.hypll import nn, optim
from fmgnn_fast.hypll._ball import PoincareBall

__all__ = ["PoincareBall", "nn", "optim"]
