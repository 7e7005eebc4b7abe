"""Matrix products at float32 accuracy on float16 tensor cores.

A row is divided by a power of two that bounds it, and split into a high and a low float16 part.
Together they keep 22 bits, as two TF32 parts would, in half the registers and at twice the rate.
A product takes three passes, since low × low is below the rounding. A row of bfloat16 or float16
is its own high part.
"""

import triton.language as tl

from .language import inline

FULL_SCALE = tl.constexpr(2.0**15)  # what the bound becomes, near the top of float16's range
PRODUCT_UNIT = tl.constexpr(2.0**-30)  # 1 / FULL_SCALE²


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
    """Exact, which the hardware's division need not be."""
    return ((254 << 23) - bound.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@inline
def split(block: tl.tensor, bounds: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """The float16 parts of `block` × FULL_SCALE / `bounds`, with a bound for each row."""
    block *= (inverse_bound(bounds) * FULL_SCALE)[:, None]
    high = block.to(tl.float16)
    parts = (high,)
    if PARTS == 2:
        parts = (high, (block - high.to(tl.float32)).to(tl.float16))  # type: ignore[assignment]
    return parts


@inline
def product(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Tensor cores truncate their sums, so the small terms go first and each call starts at 0."""
    result = tl.full((a[0].shape[0], b[0].shape[1]), 0, tl.float32)
    if len(a) == 2:
        result = tl.dot(a[1], b[0], result)
    if len(b) == 2:
        result = tl.dot(a[0], b[1], result)
    return tl.dot(a[0], b[0], result)
