"""Sums of float32 products that keep about 46 bits, with no float64 operation for an element.

Each vector is *scaled*: multiplied by the power of two that brings its largest entry into [2, 4).
The products then have a known bound, and one multiply-add onto a larger constant rounds them to
that constant's grid. Sums on the grid are exact, and a second multiply-add gives what was rounded
away. Scaling also keeps squares from leaving float32's range.
"""

# Device code builds its vectors by growing tuples, whose length mypy takes as fixed.
# mypy: disable-error-code="assignment"

import functools

import torch
import triton
import triton.language as tl

from .language import INTERPRETED, constant, inline, or_nan

_MANTISSA = tl.constexpr(2**23 - 1)


@functools.cache
def suits(device: torch.device) -> bool:
    """Whether compensated sums are cheaper than float64 on this device.

    They are not on an A100, an H100, a B200 or AMD's Instinct cards.
    """
    if device.type != "cuda":
        return True
    major, minor = torch.cuda.get_device_capability(device)
    return major != 9 and (major, minor) not in ((8, 0), (10, 0))


@inline
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """A fused multiply-add, also in Triton 3.6's interpreter, which would round the product."""
    if INTERPRETED:
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@inline
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@inline
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@inline
def _exponent(power: tl.tensor) -> tl.tensor:
    return (_bits(power) >> 23) - 127


@inline
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The factor that scales a vector with this largest entry. An infinite entry gives NaN."""
    field = tl.maximum(_bits(largest) >> 23, 1)
    return or_nan(field < 255, _float((255 - field) << 23))


@inline
def error_of_sum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """What rounding takes from a + b: Knuth's two-sum."""
    rounded = a + b
    of_b = rounded - a
    return (a - (rounded - of_b)) + (b - of_b)


@triton.constexpr_function
def _product_step(width: int) -> float:
    """The step of the grid that products are rounded to.

    A product of scaled entries is below 16, or 2²² steps. An int32 holds the sum of a row's.
    """
    return 2.0 ** (max((width - 1).bit_length(), 8) - 26)


@inline
def split_product(a: tl.tensor, b: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The product of scaled entries, as a whole number of steps and the rest."""
    grid = constant(_product_step(WIDTH) * 3 * 2**22, a)
    rounded = _fma(a, b, grid)
    return _bits(rounded) - _bits(grid), _fma(a, b, grid - rounded)


@inline
def joined_product(
    steps: tl.tensor, rest: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """In float64, the inner product of two vectors from the sums of `split_product`."""
    field = (1023 - _exponent(a_scale) - _exponent(b_scale)).to(tl.int64)
    scaled = steps.to(tl.float64) * _product_step(WIDTH) + rest.to(tl.float64)
    return scaled * (field << 52).to(tl.float64, bitcast=True)


@inline
def split_coefficients(coefficients: tl.tuple, scales: tl.tuple) -> tl.tuple:
    """Turns float64 coefficients of vectors into those of the scaled vectors, over a power of two.

    Returns their high parts, which are below 2, their low parts, and that power. The bits are
    moved as integers, since a conversion is as slow as any other operation in float64.
    """
    words, exponents = [x.to(tl.int64, bitcast=True) for x in coefficients], ()
    top = tl.full(scales[0].shape, -126, tl.int32)
    for i in tl.static_range(len(coefficients)):
        exponents += (((words[i] >> 52).to(tl.int32) & 2047) - 1023 - _exponent(scales[i]),)
        top = tl.maximum(top, exponents[i])
    top = tl.minimum(top, 127)
    highs, lows = (), ()
    for i in tl.static_range(len(coefficients)):
        field = tl.minimum(tl.maximum(exponents[i] - top + 127, 0), 255)
        power = ((words[i] >> 63).to(tl.int32) << 31) | (field << 23)
        highs += (_float(power | ((words[i] >> 29).to(tl.int32) & _MANTISSA)),)
        further = _float(power | ((words[i] >> 6).to(tl.int32) & _MANTISSA))
        lows += ((further - _float(power)) * 2.0**-23,)
    return highs, lows, _float((top + 127) << 23)


@inline
def combination(highs: tl.tuple, lows: tl.tuple, vectors: tl.tuple) -> tl.tuple:
    """Σ (high + low) vector for scaled vectors, as a part on the grid and the rest."""
    # Each term is below 8, so two running sums are within a factor of 2, and subtract exactly.
    grid = constant(24 * len(vectors), vectors[0])
    running = _fma(highs[0], vectors[0], grid)
    rest = _fma(lows[0], vectors[0], _fma(highs[0], vectors[0], grid - running))
    for i in tl.static_range(1, len(vectors)):
        rounded = _fma(highs[i], vectors[i], running)
        rest = _fma(lows[i], vectors[i], rest + _fma(highs[i], vectors[i], running - rounded))
        running = rounded
    return running - grid, rest
