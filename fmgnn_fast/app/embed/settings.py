"""The settings of `embed`. They are saved with a run, so no name may change."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from fmgnn_fast.app.embed.space import MOST_DIMENSIONS, Space

DEFAULT_DIM = 10


@dataclass
class Settings:
    """The arguments of `embed` that decide its result, checked and brought into one form."""

    preserve: str
    space: str
    dim: Any
    epochs: int | None
    seed: int
    baseline: bool
    held_out: bool

    def __post_init__(self) -> None:
        if self.preserve not in ("hierarchy", "distances"):
            raise ValueError(f"preserve must be hierarchy or distances, got {self.preserve!r}")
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
        self.dim = self.dim or DEFAULT_DIM
