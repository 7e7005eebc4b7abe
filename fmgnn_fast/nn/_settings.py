"""These have moved to `fmgnn_fast.limits`."""

from fmgnn_fast.limits import (  # noqa: F401
    DEFAULT_CURVATURES,
    as_curvature,
    as_curvatures,
    as_fraction,
    as_size,
    check_landmarks,
)
