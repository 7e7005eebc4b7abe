"""Arithmetic, comparisons and conversions."""

import numpy as np

from .decoding import decodes, elementwise
from .faults import UnknownInstruction
from .formats import F32, FORMATS, PRED, flushed, rounded

_ROUNDINGS = ("rn", "rz", "rm", "rp")
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_EXACT = {  # name: (function, operands)
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "fma": (lambda a, b, c: a * b + c, 3),
    "mad": (lambda a, b, c: a * b + c, 3),
    "div": (np.divide, 2),
    "rem": (np.fmod, 2),
    "neg": (np.negative, 1),
    "abs": (np.abs, 1),
    "copysign": (lambda sign, x: np.copysign(x, sign), 2),
    "sqrt": (np.sqrt, 1),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1),
    "rcp": (np.reciprocal, 1),
    "ex2": (np.exp2, 1),
    "lg2": (np.log2, 1),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "tanh": (np.tanh, 1),
}


def _ulps(count):
    return lambda exact: count * np.spacing(np.abs(exact).astype(np.float32))


# The largest error of each approximate float32 instruction, from the PTX ISA manual.
_ERROR_BOUNDS = {
    "div": _ulps(2),
    "rcp": _ulps(1),
    "ex2": _ulps(2),
    "sqrt": lambda exact: 2**-23 * np.abs(exact),
    "rsqrt": lambda exact: 2**-22.9 * np.abs(exact),
    "tanh": lambda exact: 2**-11 * np.abs(exact),
    "lg2": lambda exact: 2**-22 * np.maximum(np.abs(exact), 1),  # absolute between 1/2 and 2
    "sin": lambda exact: 2**-20.5,
    "cos": lambda exact: 2**-20.5,
}


@decodes(*_EXACT)
def _arithmetic(opcode):
    form = opcode.format
    function, arity = _EXACT[opcode.name]
    if not form.is_float:
        return _integer_arithmetic(opcode, function, arity)
    mode = opcode.take(*_ROUNDINGS, "approx", "full")
    if mode in ("approx", "full") and form is F32:
        function = _approximated(function, _ERROR_BOUNDS[opcode.name])
    elif mode == "approx" and "ftz" in opcode.modifiers:
        function = _on_upper_words(function)
    elif mode in ("rz", "rm", "rp"):
        function = _widened(function, form, mode)
    elif arity == 3:
        function = _widened(function, form)
    return elementwise(_with_float_modifiers(opcode, function), form, *[form] * arity)


def _on_upper_words(function):
    """A guess in float64: only the upper 32 bits count, and subnormal numbers are zeros."""

    def upper(x):
        bits = x.view(np.uint64) & np.uint64(0xFFFFFFFF << 32)
        return bits.view(np.float64) * (np.abs(x) >= np.finfo(np.float64).tiny)

    return lambda x: upper(function(upper(x)))


def _widened(function, form, mode=None):
    """Computed in a wider type, which holds a float32 product exactly, and rounded at the end."""
    wide = np.longdouble if form.name == "f64" else np.float64

    def compute(first, *others):
        exact = function(first.astype(wide), *others)
        return rounded(exact, form.dtype, mode) if mode else exact

    return compute


def _approximated(function, bound):
    """Off by a share of the documented bound that depends only on the last operand's bits.

    The share is spread evenly over (-1, 1), and is 0 at zero and at powers of two.
    """

    def compute(*operands):
        exact = function(operands[0].astype(np.float64), *operands[1:])
        mantissa = operands[-1].view(np.uint32) & 0x7FFFFF
        share = (mantissa * np.uint32(0x9E3779B1)).view(np.int32) * 2.0**-31
        allowed = bound(exact)
        result = (exact + share * allowed).astype(np.float32)
        # Rounding can carry the result past the bound, and an exact zero has no error.
        return np.where((np.abs(result - exact) <= allowed) & (exact != 0), result, exact)

    return compute


def _with_float_modifiers(opcode, function):
    """`.ftz` flushes subnormal operands and results, and `.sat` clamps to [0, 1]."""
    flush, saturate = opcode.take("ftz") and F32 in opcode.formats, opcode.take("sat")

    def compute(*operands):
        result = function(*(map(flushed, operands) if flush else operands))
        if saturate:
            return np.fmin(np.fmax(result, 0), 1)
        return flushed(result) if flush and result.dtype.kind == "f" else result

    return compute if flush or saturate else function


def _integer_arithmetic(opcode, function, arity):
    form = opcode.format
    if opcode.name == "div":  # rounds toward zero
        return elementwise(lambda a, b: (a - np.fmod(a, b)) // b, form, form, form)
    part = opcode.take("lo", "hi", "wide")
    bits = 8 * form.dtype.itemsize
    if part == "wide":
        wide = FORMATS[f"{form.name[0]}{2 * bits}"]
        sources = (form, form, wide)[:arity]
        return elementwise(lambda a, *rest: function(a.astype(wide.dtype), *rest), wide, *sources)
    if part == "hi":

        def function(a, b, addend=0):
            return (a.astype(object) * b.astype(object) >> bits).astype(form.dtype) + addend

    return elementwise(function, form, *[form] * arity)


@decodes("min", "max")
def _extremum(opcode):
    keeps_nan = opcode.take("NaN")
    choices = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[opcode.name]
    function = _with_float_modifiers(opcode, choices[bool(keeps_nan)])
    return elementwise(function, *[opcode.format] * 3)


_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
# These also hold if either operand is NaN, so each is the negation of an ordered comparison.
_OPPOSITES = {
    "equ": "ne",
    "neu": "eq",
    "ltu": "ge",
    "leu": "gt",
    "gtu": "le",
    "geu": "lt",
    "nan": "num",
}


@decodes("setp")
def _compare(opcode):
    name = opcode.require(*_ORDERED, *_OPPOSITES)
    test = _ORDERED.get(name) or (lambda a, b: ~_ORDERED[_OPPOSITES[name]](a, b))
    run = elementwise(_with_float_modifiers(opcode, test), PRED, opcode.format, opcode.format)
    if not opcode.format.name.endswith("x2"):
        return run

    def run_on_pairs(threads, destinations, *operands):
        form = opcode.format
        results = test(*(form.numbers(threads.read(operand, form.dtype)) for operand in operands))
        for destination, result in zip(destinations, results.T, strict=True):
            threads.write(destination, result)

    return run_on_pairs


@decodes("cvt")
def _convert(opcode):
    target, source = opcode.formats
    mode = opcode.take(*_ROUNDINGS, "rna", *_TO_INTEGER)
    if target.name.endswith("x2") and mode == "rn":
        return elementwise(lambda high, low: np.stack([low, high], 1), target, source, source)
    if mode == "rna":
        return elementwise(lambda x: target.stored(x, ties_away=True), FORMATS["b32"], source)
    if mode in ("rz", "rm", "rp") and target.dtype.kind != "f":
        raise UnknownInstruction(opcode.text)

    def convert(x):
        if mode in ("rz", "rm", "rp"):
            return rounded(x.astype(np.longdouble), target.dtype, mode)
        if mode in _TO_INTEGER:
            x = _TO_INTEGER[mode](x)
        if source.is_float and not target.is_float:  # saturates, and takes NaN to 0
            limits = np.iinfo(target.dtype)
            return np.clip(np.nan_to_num(x.astype(np.longdouble)), limits.min, limits.max)
        return x

    if source.is_float:
        return elementwise(_with_float_modifiers(opcode, convert), target, source)
    return elementwise(convert, target, source)
