"""A product of hyperbolic, flat and spherical factors, written as in `H5,S5`."""

import re
from typing import NamedTuple

from fmgnn_fast.limits import LIMITS

MOST_DIMENSIONS = 1024

_SIGNS = {"H": -1, "E": 0, "S": 1}
_GEOMETRIES = {-1: "hyperbolic", 0: "flat", 1: "spherical"}


class Factor(NamedTuple):
    sign: int  # of its curvature
    dim: int


class Space(tuple[Factor, ...]):
    @classmethod
    def parse(cls, text: str) -> "Space":
        matches = [
            re.fullmatch(r"\s*([HES])(\d{1,9})\s*", part) for part in text.upper().split(",")
        ]
        if not all(match and int(match[2]) for match in matches):
            raise ValueError(
                "space must be auto, or factors such as H10 or H5,S5: H (hyperbolic), E (flat) or "
                f"S (spherical), each with its dimension. Got {text!r}"
            )
        space = cls(Factor(_SIGNS[match[1]], int(match[2])) for match in matches if match)
        if len(space) > (most := LIMITS["factors"]) or space.dim > MOST_DIMENSIONS:
            raise ValueError(
                f"space is over the limit of {most} factors and {MOST_DIMENSIONS:,} dimensions"
            )
        return space

    @classmethod
    def split(cls, dim: int, *signs: int) -> "Space":
        """Returns a space whose `dim` dimensions are shared evenly among factors of these signs."""
        each, extra = divmod(dim, len(signs))
        return cls(Factor(sign, each + (place < extra)) for place, sign in enumerate(signs))

    @property
    def dim(self) -> int:
        return sum(factor.dim for factor in self)

    @property
    def width(self) -> int:
        return max(factor.dim for factor in self)

    @property
    def roomiest(self) -> int:
        """The place of the factor that has the most room for far points. A sphere has the least."""
        ranks = [(one.sign > 0, one.sign < 0, -min(one.dim, 2)) for one in self]
        return ranks.index(min(ranks))

    @property
    def is_flat(self) -> bool:
        return not any(factor.sign for factor in self)

    @property
    def geometry(self) -> str:
        """The space in words, such as "hyperbolic" or "hyperbolic and spherical"."""
        return " and ".join(dict.fromkeys(_GEOMETRIES[factor.sign] for factor in self))

    def __str__(self) -> str:
        letters = {sign: letter for letter, sign in _SIGNS.items()}
        return ",".join(f"{letters[factor.sign]}{factor.dim}" for factor in self)
