"""The row ops behind `fmgnn_fast.geoopt`. Not public: the manifolds are."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fmgnn_fast import _checks, backends
from fmgnn_fast.backends import reference
from fmgnn_fast.ops._arguments import Curvature, as_rows, check_points, curvature, with_shape
from fmgnn_fast.ops._registry import define_op


def _define(name: str) -> Callable[..., Tensor]:
    # x, y, z: [N, d]; k: [1], or [2] with mobius_scalar_mul's r
    return define_op(
        name,
        "Tensor x, Tensor? y, Tensor? z, Tensor k, bool project, bool to_tangent",
        lambda x, *_: x.shape[:1] if name in reference.GIVE_NUMBERS else x.shape,
        formula=partial(reference.method, name),
    )


_OPS = {name: _define(name) for name in backends.METHODS}


def method(
    name: str,
    x: Tensor,
    y: Tensor | None = None,
    z: Tensor | None = None,
    *,
    k: Curvature,
    r: Tensor | None = None,
    project: bool = True,
    to_tangent: bool = False,
) -> Tensor:
    """Run one of `backends.METHODS` on vectors `[..., d]`, whose leading dimensions broadcast."""
    given = {label: v for label, v in zip("xyz", (x, y, z), strict=True) if v is not None}
    _checks.check_floats(**given)
    check_points("x", x)
    vectors = list(given.values())
    if any(v.shape != x.shape for v in vectors):
        vectors = list(torch.broadcast_tensors(*vectors))
    shape = vectors[0].shape
    params = curvature(k, x)
    if r is not None:
        params = torch.cat([params, r.reshape(1).to(params)])
    rows = [*map(as_rows, vectors), None, None][:3]
    out = _OPS[name](*rows, params, project, to_tangent)
    return with_shape(out, shape[:-1] if name in reference.GIVE_NUMBERS else shape)
