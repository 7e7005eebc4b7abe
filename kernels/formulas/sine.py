"""sin_k and cos_k, which are sinh and cosh in a ball, on dual numbers."""

import triton.language as tl

from ..language import inline
from .dual import affine, div, fixed, floored, mul, squared, through
from .lorentz import boost
from .radial import free_exp


@inline
def sine(z: tl.tuple, k: tl.tensor) -> tl.tuple:
    """sin_k(r)/r and cos_k(r) at z = k r², in float64. In a ball √-k r stops at 300."""
    if k < 0:
        square = affine(floored(z, -(300**2)), -1)
        cosh, sinh = boost(square[0])
        ratio, cosine = through(square, sinh), through(square, cosh)
    else:  # from the tangent of half the angle
        quarter = affine(z, 0.25)
        tan = through(quarter, free_exp(quarter[0], k))
        inverse = div(fixed(1, z), affine(mul(quarter, squared(tan)), 1, 1))
        ratio, cosine = mul(tan, inverse), affine(inverse, 2, -1)
    return ratio, cosine
