"""Matrix products at float32 accuracy, or well beyond it, on float16 tensor cores.

A row is divided by a power of two that bounds its norm, and split into float16 parts.

- One part is all of a row of bfloat16 or float16.
- Two parts keep 22 bits, as two TF32 parts would, in half the registers and at twice the rate. A
  product takes three passes, since low × low is below the rounding.
- Three parts are for sums that cancel, such as ‖x‖² + ‖y‖² - 2<x, y> of close points. The first is
  rounded to a *grid* of 2⁻¹¹ of the bound, so the product of two first parts is a sum of whole
  numbers below 2²⁴, which tensor cores get exactly (after Ozaki et al. 2012). The other five passes
  go to a second sum, which is some 2¹² times smaller and errs that much less.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .formulas.pair_function import rounded_to
from .language import INTERPRETED, inline

FULL_SCALE = tl.constexpr(2.0**15)  # what the bound becomes, near the top of float16's range
PRODUCT_UNIT = tl.constexpr(2.0**-30)  # 1 / FULL_SCALE²
GRID = tl.constexpr(2.0**-11)


@triton.constexpr_function
def has_wgmma() -> bool:
    """Whether the card is a Hopper, whose products can read their factors from shared memory."""
    return not INTERPRETED and cuda_capability_geq(9) and not cuda_capability_geq(10)


@inline
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@inline
def norm_bound(squares: tl.tensor) -> tl.tensor:
    """A power of two above the root of a float64, and far enough from 0 to multiply gradients."""
    exponent = (squares.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF
    return _power_of_two(tl.minimum(tl.maximum(((exponent + 1) >> 1) - 511, -37), 126))


@inline
def size_bound(size: tl.tensor) -> tl.tensor:
    """A power of two above a float32 that is not negative."""
    exponent = size.to(tl.int32, bitcast=True) >> 23
    return _power_of_two(tl.minimum(tl.maximum(exponent - 126, -96), 126))


@inline
def inverse_bound(bound: tl.tensor) -> tl.tensor:
    """The reciprocal of a power of two. It is exact, which the hardware's division need not be."""
    return ((254 << 23) - bound.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@inline
def split(block: tl.tensor, bounds: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """The float16 parts of `block` × FULL_SCALE / `bounds`, with a bound for each row."""
    block *= (inverse_bound(bounds) * FULL_SCALE)[:, None]
    parts = ()
    if PARTS == 3:
        whole = rounded_to(block, GRID * FULL_SCALE)
        parts, block = (whole.to(tl.float16),), block - whole
    high = block.to(tl.float16)
    parts += (high,)
    if PARTS > 1:
        parts += ((block - high.to(tl.float32)).to(tl.float16),)
    return parts


@inline
def _sum_of_passes(a: tl.tuple, b: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    """The products of parts i and j with i + j from `FIRST` on, as far as they matter.

    Tensor cores truncate their sums, so the small terms go first and each call starts at 0.
    """
    result = tl.full((a[0].shape[0], b[0].shape[1]), 0, tl.float32)
    for order in tl.static_range((len(a) if len(a) > len(b) else len(b)) - 1, FIRST - 1, -1):
        for i in tl.static_range(order + 1):
            if i < len(a) and order - i < len(b):
                result = tl.dot(a[i], b[order - i], result)
    return result


@inline
def product(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return _sum_of_passes(a, b, 0)


@inline
def product_parts(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """The exact sum and the small one if the factors have three parts, and else `product` alone."""
    return (tl.dot(a[0], b[0]), _sum_of_passes(a, b, 1)) if len(a) == 3 else (product(a, b),)
