"""The settings of `embed`. They are saved with a run, so no name may change."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from fmgnn_fast.app.embed.space import MOST_DIMENSIONS, Space

DEFAULT_DIM, DEFAULT_DIM_OF_TRIPLES = 10, 32


@dataclass
class _Common:
    """The arguments of `embed` that decide its result, checked and brought into one form."""

    space: str
    dim: Any
    epochs: int | None
    seed: int
    baseline: bool
    held_out: bool

    def __post_init__(self) -> None:
        for name, least, most in (
            ("dim", 1, MOST_DIMENSIONS),
            ("epochs", 1, 10**9),
            ("seed", 0, 2**63),
        ):
            if (value := getattr(self, name)) is None and name != "seed":
                continue
            if not (isinstance(value, Integral) and least <= int(value) <= most):
                raise ValueError(
                    f"{name} must be a whole number from {least} to {most:,}, got {value!r}"
                )
            setattr(self, name, int(value))
        if self.space != "auto":
            parsed = Space.parse(str(self.space))
            if self.dim not in (None, parsed.dim):
                raise ValueError(
                    f"the space {parsed} has {parsed.dim} dimensions, but dim is {self.dim}"
                )
            self.space, self.dim = str(parsed), parsed.dim


@dataclass
class Settings(_Common):
    preserve: str

    def __post_init__(self) -> None:
        if self.preserve not in ("hierarchy", "distances"):
            raise ValueError(f"preserve must be hierarchy or distances, got {self.preserve!r}")
        super().__post_init__()
        self.dim = self.dim or DEFAULT_DIM


@dataclass
class TripleSettings(_Common):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.dim = self.dim or DEFAULT_DIM_OF_TRIPLES
        if self.space == "auto":
            self.space = f"H{self.dim}"
        if self.space not in (f"H{self.dim}", f"E{self.dim}"):
            raise ValueError(
                f"triples take one hyperbolic or flat factor, as H32, got {self.space}"
            )
        if self.dim % 2:
            raise ValueError(
                f"dim must be even, as relations rotate coordinates in pairs, got {self.dim}"
            )
