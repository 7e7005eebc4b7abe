"""Givens rotations and reflections, alone and within the queries of knowledge-graph models."""

from .arguments import Argument, Curvatures, Flag, Vectors
from .axes import BY_ROW, Follows
from .common import ROWS, VECTOR
from .declaration import Op

# Three of them in a row end short of a half dtype's rim, and of the sphere's antipode.
_TANGENTS = Vectors(VECTOR, extent=(1.0, 0.45))
_PAIRS = Vectors(VECTOR, extent=(3.0, 3.0), usual_norm=3.0)
_K = Curvatures(BY_ROW)
_REFLECT = Flag(False)


def _op(name: str, **arguments: Argument) -> Op:
    return Op(
        name,
        arguments,
        VECTOR,
        reference=f"givens.{name}",
        triton=(f"givens.{name}", f"givens.{name}_backward"),
        test_sizes={"width": Follows("width", times=2)},
        paired=True,
    )


OPS = [
    _op("givens", x=ROWS, pairs=_PAIRS, reflect=_REFLECT),
    _op(
        "rotate_and_translate",
        v=_TANGENTS,
        pairs=_PAIRS,
        before=_TANGENTS,
        after=_TANGENTS,
        k=_K,
        reflect=_REFLECT,
    ),
    _op(
        "attend_and_translate",
        v=_TANGENTS,
        rotation=_PAIRS,
        reflection=_PAIRS,
        context=Vectors(VECTOR, extent=(20.0, 20.0), usual_norm=4.0),
        after=_TANGENTS,
        k=_K,
    ),
]
