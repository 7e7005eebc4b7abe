"""PTX's types: how a register holds each, and how a result is rounded to it."""

from dataclasses import dataclass

import numpy as np

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(frozen=True)
class Format:
    """A type that NumPy has, so that a register's contents are its numbers."""

    name: str
    dtype: np.dtype

    @property
    def is_float(self):
        return "f" in self.name

    def numbers(self, stored):
        return stored

    def stored(self, numbers):
        return numbers.astype(self.dtype, copy=False)


class _Shortened(Format):
    """The leading bits of a float32: bfloat16, or TF32, which keeps all 32 in its register."""

    def numbers(self, stored):
        if self.name == "tf32":
            return (stored & np.uint32(0xFFFFE000)).view(np.float32)
        return (stored.astype(np.uint32) << 16).view(np.float32)

    def stored(self, numbers, ties_away=False):
        dropped = 13 if self.name == "tf32" else 16
        bits = numbers.astype(np.float32).view(np.uint32)
        round_ties_up = 1 if ties_away else bits >> dropped & 1
        bits = bits + ((1 << dropped - 1) - 1) + round_ties_up
        kept = np.where(np.isnan(numbers), np.uint32(0x7FFFFFFF), bits) >> dropped
        return kept << dropped if self.name == "tf32" else kept.astype(np.uint16)


class _Pair(Format):
    """Two 16-bit numbers in a register. Their numbers are `[threads, 2]`, the low half first."""

    @property
    def half(self):
        return FORMATS[self.name.removesuffix("x2")]

    def numbers(self, stored):
        return self.half.numbers(np.ascontiguousarray(stored).view(self.half.dtype).reshape(-1, 2))

    def stored(self, numbers):
        return self.half.stored(numbers).ravel().view(np.uint32)


FORMATS = {
    form.name: form
    for form in (
        Format("pred", np.dtype(bool)),
        *(Format(f"{kind}{8 * size}", UNSIGNED[size]) for kind in "bu" for size in UNSIGNED),
        *(Format(f"s{8 * size}", np.dtype(f"i{size}")) for size in UNSIGNED),
        *(Format(f"f{8 * size}", np.dtype(f"f{size}")) for size in (2, 4, 8)),
        _Shortened("bf16", UNSIGNED[2]),
        _Shortened("tf32", UNSIGNED[4]),
        *(_Pair(f"{kind}16x2", UNSIGNED[4]) for kind in ("f", "bf", "s", "u")),
    )
}
PRED, U32, U64, F32 = (FORMATS[name] for name in ("pred", "u32", "u64", "f32"))


def rounded(exact, dtype, mode):
    """Wider floats as `dtype`: toward zero ("rz"), minus ("rm") or plus ("rp") infinity."""
    nearest = exact.astype(dtype)
    if mode == "rz":
        overshot, toward = np.abs(nearest) > np.abs(exact), 0
    else:
        overshot, toward = (nearest > exact, -np.inf) if mode == "rm" else (nearest < exact, np.inf)
    return np.where(overshot, np.nextafter(nearest, dtype.type(toward)), nearest)


def flushed(x):
    """With subnormal float32 numbers as zeros of their sign."""
    return x * (np.abs(x) >= np.finfo(np.float32).tiny)
