"""Short vectors whose zeros are known when they are compiled, and so cost nothing.

An entry is `(x,)`, or `()` for a zero. The compiler could not drop a product with a plain 0, since
the other factor may be NaN. A tensor alone counts as a vector of one entry.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment, misc, var-annotated"

import triton.language as tl

from ..language import constant, empty_sum, inline


@inline
def unit(AT: tl.constexpr, LENGTH: tl.constexpr, like: tl.tensor) -> tl.tuple:
    """The vector with a 1 at `AT`. It is all zeros if `AT` lies outside it."""
    vector = ()
    for i in tl.static_range(LENGTH):
        if i == AT:
            vector += ((constant(1, like),),)
        else:
            vector += ((),)
    return vector


@inline
def zeros_like(a: tl.tuple) -> tl.tuple:
    return constant(0, a) if isinstance(a, tl.tensor) else unit(-1, len(a), None)


@inline
def times(a: tl.tuple, factor: tl.tensor) -> tl.tuple:
    if isinstance(a, tl.tensor):
        result = a * factor
    else:
        result = ()
        for i in tl.static_range(len(a)):
            if len(a[i]) == 0:
                result += ((),)
            else:
                result += ((a[i][0] * factor,),)
    return result


@inline
def plus(a: tl.tuple, b: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """Returns a + b × factor, where a known zero costs nothing."""
    if isinstance(a, tl.tensor):
        result = a + b * factor
    else:
        result = ()
        for i in tl.static_range(len(a)):
            if len(b[i]) == 0:
                result += (a[i],)
            elif len(a[i]) == 0:
                result += ((b[i][0] * factor,),)
            else:
                result += ((a[i][0] + b[i][0] * factor,),)
    return result


@inline
def select(mask: tl.tensor, yes: tl.tuple, no: tl.tuple) -> tl.tuple:
    if isinstance(yes, tl.tensor):
        result = tl.where(mask, yes, no)
    else:
        result = ()
        for i in tl.static_range(len(yes)):
            if len(yes[i]) + len(no[i]) == 0:
                result += ((),)
            elif len(yes[i]) == 0:
                result += ((tl.where(mask, 0.0, no[i][0]),),)
            elif len(no[i]) == 0:
                result += ((tl.where(mask, yes[i][0], 0.0),),)
            else:
                result += ((tl.where(mask, yes[i][0], no[i][0]),),)
    return result


@inline
def dot(a: tl.tuple, dense: tl.tuple) -> tl.tensor:
    result = empty_sum(dense[0])
    for i in tl.static_range(len(a)):
        if len(a[i]) > 0:
            result += a[i][0] * dense[i]
    return result


@inline
def filled(a: tl.tuple, zero: tl.tensor) -> tl.tuple:
    """Returns the vector as a plain tuple, with `zero` for each known zero."""
    dense = ()
    for i in tl.static_range(len(a)):
        if len(a[i]) == 0:
            dense += (zero,)
        else:
            dense += a[i]
    return dense
