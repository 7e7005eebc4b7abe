"""The list of row ops behind the methods of geoopt's manifolds."""

import math
from dataclasses import replace

from torch import Tensor

from .formulas import lorentz, point_ops, stereographic
from .formulas.radial import Limit
from .formulas.row_op import RowShape
from .row_ops import rim_of
from .rows import RowCall

_ONE, _TWO, _THREE = (RowShape(dual=True, further=count) for count in range(3))
_PAIR = replace(_TWO, y_sign=-1)

METHODS = {
    "mobius_sum": (point_ops.mobius_add, RowShape(further=1, y_sign=1)),
    "expmap": (stereographic.expmap, _TWO),
    "logmap": (stereographic.logmap, _PAIR),
    "transp": (stereographic.transp, replace(_THREE, y_sign=-1)),
    "transp0": (stereographic.transp0, _TWO),
    "egrad2rgrad": (stereographic.egrad2rgrad, _TWO),
    "inner": (stereographic.inner, replace(_THREE, outputs=0)),
    "retr": (stereographic.retr, replace(_TWO, y_sign=1)),
    "mobius_scalar_mul": (stereographic.mobius_scalar_mul, replace(_ONE, manifolds=2)),
    "lorentz_inner": (lorentz.inner, replace(_TWO, timed=True, outputs=0)),
    "lorentz_project": (lorentz.project, replace(_ONE, timed=True)),
    "lorentz_egrad2rgrad": (lorentz.egrad2rgrad, replace(_TWO, timed=True)),
    "lorentz_expmap": (lorentz.expmap, replace(_TWO, timed=True)),
    "lorentz_dist": (lorentz.dist, replace(_PAIR, timed=True, outputs=0)),
    "lorentz_logmap": (lorentz.logmap, replace(_PAIR, timed=True)),
    "lorentz_transp": (lorentz.transp, replace(_THREE, timed=True, y_sign=-1)),
}


def method(
    name: str,
    x: Tensor,
    y: Tensor | None,
    z: Tensor | None,
    params: Tensor,
    project: bool,
    to_tangent: bool,
) -> RowCall:
    formula, shape = METHODS[name]
    rim = rim_of(x) if project else Limit(-math.inf, math.inf)
    shape = replace(shape, rim=rim, project=project, tangent=to_tangent)
    backward = formula if shape.dual else point_ops.mobius_add_back
    return RowCall(formula, backward, shape, True, x, params, y, z=z)
