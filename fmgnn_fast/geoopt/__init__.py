"""geoopt's manifolds on the kernels: change the import, and keep the model and its checkpoints."""

try:
    import geoopt as _geoopt  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fmgnn_fast.geoopt needs geoopt: install the extra, fmgnn-fast[geoopt]", name="geoopt"
    ) from error

from fmgnn_fast.geoopt._lorentz import Lorentz
from fmgnn_fast.geoopt._stereographic import (
    PoincareBall,
    PoincareBallExact,
    SphereProjection,
    SphereProjectionExact,
    Stereographic,
    StereographicExact,
)

__all__ = [
    "Lorentz",
    "PoincareBall",
    "PoincareBallExact",
    "SphereProjection",
    "SphereProjectionExact",
    "Stereographic",
    "StereographicExact",
]
