"""Shapes, the limits of their axes, and the sizes that tests give them.

A shape names its axes, as in `"rows manifolds width"`, and axes of one name have one size. An axis
may also be a number, `rows+1`, or `manifolds|1` (that size, or 1 for a vector that all share).
Likewise a curvature or a scalar of shape `rows|1` is given for each row, or once for all.
"""

from typing import Literal, NamedTuple

# The least and the largest size of an axis. docs/limits.md states them for users.
LIMITS = {
    "manifolds": (1, 4),
    "factors": (1, 32),
    "width": (1, 2**20),
    "landmarks": (1, 2**16),
    "features": (0, 2**24),
    "copies": (0, 2**10),
}
OTHER_LIMITS = (0, 2**36)  # far above any memory, and no product of sizes overflows 64 bits

# The shape of a curvature or a scalar that may differ from row to row.
BY_ROW = "rows|1"

# Along these axes each entry lies in a space of its own, with its own curvature.
SPACE_AXES = ("manifolds", "factors")

# Where a result has one of these axes, its entries along it do not depend on each other.
INDEPENDENT_AXES = ("batches", "heads", "sets", "rows", "count", "columns", "features", "outputs")


class Axis(NamedTuple):
    """An axis of a shape. Its length is the size called `name`, if any, plus `extra`."""

    name: str | None
    extra: int
    may_be_one: bool = False
    owner: str | None = None  # "k" or "scalar", since each of the two may be 1 on its own

    @property
    def size_name(self) -> str:
        """The name under which its size is kept.

        An axis that may be 1 has a size of its own, such as `manifolds_or_1` or `rows_of_k`.
        """
        if not self.may_be_one:
            return str(self.name)
        return f"{self.name}_of_{self.owner}" if self.owner else f"{self.name}_or_1"


def parse_shape(shape: str, owner: str | None = None) -> tuple[Axis, ...]:
    def parse(word: str) -> Axis:
        if word.isdigit():
            return Axis(None, int(word))
        name, _, extra = word.removesuffix("|1").partition("+")
        return Axis(name, int(extra or 0), word.endswith("|1"), owner)

    return tuple(map(parse, shape.split()))


def row_axes(axes: tuple[Axis, ...]) -> int:
    """How many leading axes count the rows for a C++ kernel. A bias has none: it is one row."""
    return {"batches": 2, "width": 0}.get(str(axes[0].name), 1) if axes else 0


class Follows(NamedTuple):
    """The size of an axis in a test: a multiple of one of the four sizes that tests vary."""

    size: Literal["rows", "width", "columns", "manifolds"]
    times: int = 1
    least: int = 1  # unless the axis is empty


# An op adds to these in its `test_sizes`. Any other axis follows the columns.
TEST_SIZES: dict[str, Follows | int] = {
    "rows": Follows("rows"),
    "width": Follows("width"),
    **dict.fromkeys(SPACE_AXES, Follows("manifolds")),
    **dict.fromkeys(("count", "edges"), Follows("rows", 3)),
}
