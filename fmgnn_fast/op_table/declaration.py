"""The terms in which the table declares an op: its arguments, their shapes and its result.

A shape names its axes, as in `"rows manifolds width"`, and axes of one name have one size. An axis
may also be a number, `rows+1`, or `manifolds|1` (that size, or 1 for a vector that all share).
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

# The least and the largest size of an axis. docs/formulas.md states them for users.
LIMITS = {
    "manifolds": (1, 4),
    "factors": (1, 32),
    "width": (1, 2**20),
    "landmarks": (1, 2**16),
    "features": (0, 2**24),
    "copies": (0, 2**10),
}
OTHER_LIMITS = (0, 2**36)  # far above any memory, and no product of sizes overflows 64 bits


class Axis(NamedTuple):
    """Its length is the size called `name`, if any, plus `extra`."""

    name: str | None
    extra: int
    may_be_one: bool = False

    @property
    def size_name(self) -> str:
        """An axis `manifolds|1` has a size of its own, called `manifolds_or_1`."""
        return f"{self.name}_or_1" if self.may_be_one else str(self.name)


def parse_shape(shape: str) -> tuple[Axis, ...]:
    def parse(word: str) -> Axis:
        if word.isdigit():
            return Axis(None, int(word))
        name, _, extra = word.removesuffix("|1").partition("+")
        return Axis(name, int(extra or 0), word.endswith("|1"))

    return tuple(map(parse, shape.split()))


def row_axes(axes: tuple[Axis, ...]) -> int:
    """How many leading axes count the rows for a C++ kernel. A bias has none: it is one row."""
    return {"batches": 2, "width": 0}.get(str(axes[0].name), 1) if axes else 0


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

    def __post_init__(self) -> None:
        self.axes = parse_shape(self.shape)


@dataclass
class Floats(Operand):
    """Of any floating dtype, and with any strides. Test inputs are drawn from [-1, 1]."""


@dataclass
class Lengths(Floats):
    """Divisors, so test inputs stay away from 0."""


@dataclass
class Vectors(Floats):
    """Points or tangent vectors, along the last axis.

    Test inputs have `√|k| ‖v‖` up to `extent`, in a ball and elsewhere. Choose it past every limit
    that the op applies, and short of the boundary and the poles.
    """

    extent: tuple[float, float] = (0.9, 0.9)
    on_hyperboloid: bool = False


@dataclass
class Result(Floats):
    """The op's last tensor. Forward is given None, and backward what forward returned.

    A backward pass that is given None computes it again.
    """

    optional: bool = field(default=True, kw_only=True)
    differentiable: bool = field(default=False, kw_only=True)
    backward_only: bool = field(default=True, kw_only=True)


@dataclass
class Curvatures(Operand):
    """In float64, since rounding a curvature would move the boundary of its ball."""

    squared_radius: bool = False  # Lorentz's k, which is positive
    hyperbolic: bool = False  # it is at most 0
    followed_by: Mapping[str, float] = field(default_factory=dict)  # more scalars, and test values


@dataclass
class EdgeWeights(Operand):
    """In float64 if the first argument is, else in float32."""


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
class Absent:
    """A tensor that a released schema has and the op does not take. It must be None."""


@dataclass
class Flag:
    default: bool


@dataclass
class Choice:
    """One of several names. The first is the default."""

    values: tuple[str, ...]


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
Argument = Operand | Absent | Option


class Op:
    """All that is known of an op but its formulas.

    Args:
        name: in `torch.ops.fmgnn_fast`.
        arguments: by name, in the order of the schema, tensors first.
        result: the shape of the result, whose dtype is that of the first argument. It is empty
            for an op that updates its arguments, which has no backward pass.
        formula: for a row op, `"module.function"`. That names its formula in backends/reference
            and kernels/formulas, and as `module::Function` in csrc/math. Any other op has a
            kernel of its own in each back end, and a function of its name in reference/ops.py.
        result_into: if the result is int64 positions, the axis that they point into. Such an op
            has no backward pass either.
        backends: those with a kernel for it. The reference has every op.
        api: the module of fmgnn_fast that offers it, or "embedding" for the ops of
            `fmgnn_fast.ops` whose points lie in a product of spaces.
        projected: a result in a ball is shortened to `1 - ε` of the radius, unless the op has
            a flag `project` that is off.
        bilinear: in its first two arguments. Backward then keeps the first only if the second
            needs a gradient.
        float32_only: its kernels take no other dtype.
        schema: only where a released schema is looser than the arguments.
    """

    def __init__(
        self,
        name: str,
        arguments: Mapping[str, Argument],
        result: str,
        formula: str | None = None,
        *,
        result_into: str | None = None,
        backends: tuple[str, ...] = ("cpu", "triton"),
        api: str = "ops",
        projected: bool = False,
        bilinear: bool = False,
        float32_only: bool = False,
        schema: str | None = None,
    ) -> None:
        self.name, self.arguments, self.formula = name, dict(arguments), formula
        self.result, self.result_axes = result, parse_shape(result)
        self.result_into = result_into
        self.kernel = "row_op" if formula else name  # its entry point in csrc
        self.backends, self.api = backends, api
        self.projected, self.bilinear, self.float32_only = projected, bilinear, float32_only

        self.operands = {n: a for n, a in arguments.items() if isinstance(a, Operand)}
        self.vectors = tuple(n for n, a in arguments.items() if isinstance(a, Vectors))
        self.indices = [
            (i, n, a) for i, (n, a) in enumerate(arguments.items()) if isinstance(a, Indices)
        ]
        # An argument that a call leaves out: a flag's default, or None.
        self.defaults = {
            n: a.default if isinstance(a, Flag) else None for n, a in arguments.items()
        }
        self.keeps_result = any(isinstance(a, Result) for a in arguments.values())
        self.has_manifolds = "k" in self.operands and self.operands["k"].shape == "manifolds"
        self.options = {n: a for n, a in arguments.items() if isinstance(a, Option)}
        self.schema = schema or ", ".join(f"{_schema_type(a)} {n}" for n, a in arguments.items())
        # What a kernel calls each argument. The row kernel's vectors are always x, y and z.
        renamed = dict(zip(self.vectors, "xyz", strict=False)) if formula else {}
        self.fields = {n: renamed.get(n, n) for n in (*self.operands, *self.options)}

        # Each size is that of the first axis of its name, with the curvatures read first.
        self.sizing_order = sorted(self.operands, key=lambda n: n != "k")
        self._size_sources: dict[str, tuple[int, int, int]] = {}
        for n in self.sizing_order:
            for index, axis in enumerate(self.operands[n].axes):
                if axis.name:
                    source = list(arguments).index(n), index, axis.extra
                    self._size_sources.setdefault(axis.size_name, source)
        self.size_names = tuple(self._size_sources)
        self._size_options = {
            n: i for i, (n, a) in enumerate(arguments.items()) if isinstance(a, Size)
        }

    def __repr__(self) -> str:
        return f"{self.name}({self.schema})"

    def sizes_of(self, args: Sequence[Any]) -> dict[str, int]:
        """The size of each named axis, in a call whose shapes are right. A None has no entries."""
        return {
            name: 0 if args[position] is None else args[position].shape[axis] - extra
            for name, (position, axis, extra) in self._size_sources.items()
        } | {name: args[position] for name, position in self._size_options.items()}

    def result_shape(self, sizes: Mapping[str, int]) -> list[int]:
        return [sizes[axis.name] if axis.name else axis.extra for axis in self.result_axes]


def _schema_type(argument: Argument) -> str:
    if isinstance(argument, Operand):
        return "Tensor?" if argument.optional else "Tensor"
    if isinstance(argument, Size):
        return "SymInt"
    if isinstance(argument, Number):
        return type(argument.most).__name__
    return "bool" if isinstance(argument, Flag) else "str"
