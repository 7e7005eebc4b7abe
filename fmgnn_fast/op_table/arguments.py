"""The kinds of argument. Each says what a kernel is given, and how tests draw an example of it."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from .axes import Axis, parse_shape


@dataclass
class Operand:
    """A tensor argument. All but `Floats` reach a kernel contiguous."""

    shape: str
    _: KW_ONLY
    optional: bool = False  # it may be None
    differentiable: bool = True
    backward_only: bool = False  # the forward pass does not read it
    updated: bool = False  # the op writes it in place, so its rows are dense and do not overlap
    axes: tuple[Axis, ...] = field(init=False)
    _owner: ClassVar[str | None] = None  # of its axes

    def __post_init__(self) -> None:
        self.axes = parse_shape(self.shape, self._owner)


@dataclass
class Floats(Operand):
    """A tensor of any floating dtype, with any strides. Tests draw its entries from [-1, 1]."""


@dataclass
class Bounded(Floats):
    """Floats that tests draw from a range of their own, which may be in radii, `1/√|k|`."""

    within: tuple[float, float]
    in_radii: bool = False


@dataclass
class Lengths(Floats):
    """Divisors, of which the op leaves out those that are not positive. Tests stay away from 0."""


@dataclass
class Products(Floats):
    """Inner products of the rows of the argument `of`. Tests take them with unit vectors."""

    of: str


@dataclass
class Vectors(Floats):
    """Points or tangent vectors, along the last axis.

    Test inputs have `√|k| ‖v‖` up to `extent`, in a ball and elsewhere. Choose it past every limit
    that the op applies, and short of the boundary and the poles.
    """

    extent: tuple[float, float] = (0.9, 0.9)
    on_hyperboloid: bool = False
    usual_norm: float = 0.4  # benchmarks time vectors of about this length
    trained: bool = True  # benchmarks time their gradient too


@dataclass
class Result(Floats):
    """The op's last tensor. Forward is given None, and backward what forward returned.

    A backward pass that is given None computes it again.
    """

    optional: bool = field(default=True, kw_only=True)
    differentiable: bool = field(default=False, kw_only=True)
    backward_only: bool = field(default=True, kw_only=True)


@dataclass
class Doubles(Operand):
    """A tensor that is float64 whatever the dtype of the points."""


@dataclass
class Curvatures(Doubles):
    """The op's `k`. Rounding a curvature to the points' dtype would move its ball's boundary."""

    squared_radius: bool = False  # Lorentz's k, which is positive
    hyperbolic: bool = False  # it is at most 0
    _owner = "k"


@dataclass
class Scalar(Doubles):
    """A number that may need a gradient or change from call to call, and so lies in a tensor.

    A row op has one at most, of the shape `BY_ROW`. A number that stays the same is cheaper as a
    `Number`.
    """

    shape: str = "1"
    example: float = field(kw_only=True)
    _owner = "scalar"


@dataclass
class Record(Doubles):
    """Several such numbers in one tensor, since every tensor of a call costs the host time.

    `fields` is a `NamedTuple` that names them. C++ gets a struct of that name, and a Triton
    launcher the position of each field. A record has no gradient.
    """

    shape: str = field(init=False)
    fields: Any
    differentiable: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self.shape = str(len(self.fields._fields))
        super().__post_init__()


@dataclass
class EdgeWeights(Operand):
    """The weights of a graph's edges: float64 if the first argument is, and else float32."""


@dataclass
class Indices(Operand):
    """Positions along the axis called `into`."""

    dtype: str
    into: str
    differentiable: bool = field(default=False, kw_only=True)


@dataclass
class Offsets(Indices):
    """The starts of a CSR's segments: they ascend from 0 to the size of `into`."""


@dataclass
class Seed(Operand):
    """The int64 numbers from which a kernel draws. Any values will do."""

    differentiable: bool = field(default=False, kw_only=True)


@dataclass
class Flag:
    """A switch. One that is `tested_on` adds a step that the usual test should compare too."""

    default: bool
    tested_on: bool = False
    counts: str | None = None  # the axis whose positions matter while it is on


@dataclass
class Choice:
    """One of several names. The first is the default."""

    values: tuple[str, ...]

    @property
    def default(self) -> str:
        return self.values[0]


@dataclass
class Number:
    """A setting from `least` to `most`, and of their type. Tests use `example`."""

    least: int | float
    most: int | float
    example: int | float


@dataclass
class Size(Number):
    """The size of the result's axis of its name."""


Option = Flag | Choice | Number
Argument = Operand | Option


# A `Function` may take these two in place of an op's arrays of indices.


@dataclass
class Edges:
    """A `Graph` whose nodes are the rows."""

    weighted: bool = False


@dataclass
class Pairs:
    """Indices `[2, P]`, each pair a row and a column. P is the size of the axis `count`."""

    count: str
