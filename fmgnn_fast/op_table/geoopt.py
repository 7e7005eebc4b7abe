"""The row ops behind the methods of geoopt's manifolds."""

from .arguments import Argument, Curvatures, Flag, Scalar, Vectors
from .axes import BY_ROW
from .common import LORENTZ_POINTS, NUMBER, ROWS, VECTOR
from .declaration import Op

_PROJECT = Flag(True)
_SHORT_STEPS = Vectors(VECTOR, extent=(0.45, 0.45))  # they end short of the sphere's antipode
_K, _LORENTZ_K = Curvatures(BY_ROW), Curvatures(BY_ROW, squared_radius=True)
_X, _V = LORENTZ_POINTS, ROWS


def _stereographic(
    name: str,
    vectors: list[Vectors],
    result: str = VECTOR,
    formula: str | None = None,
    projected: bool = False,
    **more: Argument,
) -> Op:
    arguments = {**dict(zip("xyz", vectors, strict=False)), "k": _K, **more}
    formula = formula or f"stereographic.{name}"
    return Op(name, arguments, result, formula, api="geoopt", projected=projected, version=2)


def _lorentz(
    name: str, vectors: list[Vectors], result: str = VECTOR, version: int = 2, **more: Argument
) -> Op:
    arguments = {**dict(zip("xyz", vectors, strict=False)), "k": _LORENTZ_K, **more}
    formula = f"lorentz.{name}"
    return Op(f"lorentz_{name}", arguments, result, formula, api="geoopt", version=version)


OPS = [
    _stereographic(
        "mobius_sum", [ROWS] * 2, formula="point_ops.mobius_add", projected=True, project=_PROJECT
    ),
    _stereographic("expmap", [ROWS, _SHORT_STEPS], projected=True, project=_PROJECT),
    _stereographic("logmap", [ROWS] * 2),
    _stereographic("transp", [ROWS] * 3),
    _stereographic("transp0", [ROWS] * 2),
    _stereographic("egrad2rgrad", [ROWS] * 2),
    _stereographic("inner", [ROWS] * 3, NUMBER),
    _stereographic("retr", [ROWS] * 2, projected=True),
    _stereographic(
        "mobius_scalar_mul",
        [ROWS],
        projected=True,
        r=Scalar(BY_ROW, example=-1.7),
        project=_PROJECT,
    ),
    _lorentz("inner", [_X, _V], NUMBER),
    _lorentz("project", [_X]),
    _lorentz("egrad2rgrad", [_X, _V]),
    _lorentz("expmap", [_X, _V], project=_PROJECT, to_tangent=Flag(False, tested_on=True)),
    _lorentz("dist", [_X, _X], NUMBER),
    _lorentz("logmap", [_X, _X]),
    _lorentz("transp", [_X, _X, _V]),
    _lorentz("dist0", [_X], NUMBER, version=1),
]
