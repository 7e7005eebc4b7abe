"""What the table says of one op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .arguments import (
    Argument,
    Choice,
    Edges,
    Flag,
    Indices,
    Number,
    Operand,
    Option,
    Pairs,
    Result,
    Scalar,
    Size,
    Vectors,
)
from .axes import BY_ROW, LIMITS, SPACE_AXES, TEST_SIZES, Follows, parse_shape


@dataclass
class Function:
    """The function of fmgnn_fast through which tests and benchmarks call an op."""

    name: str  # such as "lorentz.cdist"
    arguments: Mapping[str, Argument | Edges | Pairs] | None = None  # if they are not the op's
    settings: Mapping[str, Any] = field(default_factory=dict)  # make it return the op's own result
    widens: bool = False  # for halves its result is float32
    renamed: Mapping[str, str] = field(default_factory=dict)  # its names for the op's arguments
    reductions: tuple[str, ...] = ()  # which of "mean" and "sum" its `reduction` offers
    takes_group: bool = False  # over a process `group`, it divides the op's coupled axis itself


class Op:
    """All that is known of an op but its formulas.

    Args:
        name: in `torch.ops.fmgnn_fast`.
        arguments: by name, in the order of the schema, tensors first.
        result: the shape of the result, whose dtype is that of the first argument. It is empty
            for an op that updates its arguments, which has no backward pass.
        wide_result: the result is float64 whatever the arguments' dtype, for sums that will cancel.
        formula: for a row op, `"module.function"`. That names its formula in backends/reference
            and kernels/formulas, and as `module::Function` in csrc/math. Any other op is the
            function of its name in csrc/cpu, and declares the next two.
        reference: `"module.function"` in backends/reference, which takes the op's arguments.
        triton: `"module.function"` in kernels, for the forward pass and any backward pass.
        cuda: whether csrc/cuda has it too.
        result_into: if the result is int64 positions, the axis that they point into. Such an op
            has no backward pass, and its `function` returns the positions and their values.
        api: the module of fmgnn_fast that offers it, or "embedding" for the losses, scores and
            ranks of `fmgnn_fast.ops` that embed a graph.
        function: by default that of its name in `fmgnn_fast.ops`, if that module offers it.
            Tests call an op that has none directly.
        serves: further public functions whose main step it is, for `backend_for`.
        limits: the least and the largest size of axes that `LIMITS` lacks.
        test_sizes: for axes that `TEST_SIZES` lacks or would not suit. The sanitizers try several
            small sizes in place of a fixed one.
        projected: a result in a ball is shortened to `1 - ε` of the radius, unless the op has
            a flag `project` that is off.
        bilinear: in its first two arguments. Backward then keeps the first only if the second
            needs a gradient.
        paired: it turns its vectors' coordinates in pairs, so the width is even. Like a row op
            it takes its vectors first, and is called through `row_op`.
        symmetric: exchanging its first two arguments transposes the result.
        broadcasts: in its public functions, any leading dimensions stand for the result's first
            axis. That goes without saying for `batches`, and for a row op on one manifold.
        coupled: those of the result's `INDEPENDENT_AXES` that are not so here, as under a softmax.
            Processes cannot divide a call along them.
        version: exported programs hold an op's schema, so a released one changes only with this
            number, and ops/_released_schemas.py then keeps the old one running.
    """

    def __init__(
        self,
        name: str,
        arguments: Mapping[str, Argument],
        result: str,
        formula: str | None = None,
        *,
        reference: str | None = None,
        triton: tuple[str, ...] = (),
        cuda: bool = False,
        result_into: str | None = None,
        wide_result: bool = False,
        api: str = "ops",
        function: Function | None = None,
        serves: tuple[str, ...] = (),
        limits: Mapping[str, tuple[int, int]] | None = None,
        test_sizes: Mapping[str, Follows | int] | None = None,
        projected: bool = False,
        bilinear: bool = False,
        paired: bool = False,
        symmetric: bool = False,
        broadcasts: bool = False,
        coupled: tuple[str, ...] = (),
        version: int = 1,
    ) -> None:
        self.name, self.arguments = name, dict(arguments)
        self.result, self.result_axes, self.result_into = result, parse_shape(result), result_into
        self.formula, self.reference, self.triton = formula, reference, triton
        self.kernel = "row_op" if formula else name  # its entry point in csrc
        self.backends = ("cpu",) + ("triton",) * bool(formula or triton) + ("cuda",) * cuda
        self.projected, self.bilinear, self.symmetric = projected, bilinear, symmetric
        self.paired, self.wide_result = paired, wide_result
        self.limits = LIMITS | dict(limits or {})
        self._test_sizes = TEST_SIZES | dict(test_sizes or {})

        self.api, in_ops = api, api in ("ops", "embedding")
        self.function = function or (Function(f"ops.{name}") if in_ops else None)
        own = (self.function.name,) if self.function and (in_ops or api == "lorentz") else ()
        self.public_functions = own + serves

        self.overload = "default" if version == 1 else f"v{version}"
        self.schema = ", ".join(f"{_schema_type(a)} {n}" for n, a in arguments.items())
        self.operands = {n: a for n, a in arguments.items() if isinstance(a, Operand)}
        self.options = {n: a for n, a in arguments.items() if isinstance(a, Option)}
        self.vectors = tuple(n for n, a in arguments.items() if isinstance(a, Vectors))
        self.biases = tuple(n for n in self.vectors if self.operands[n].shape == "width")
        self.scalars = tuple(n for n, a in arguments.items() if isinstance(a, Scalar))
        self.indices = [
            (i, n, a) for i, (n, a) in enumerate(arguments.items()) if isinstance(a, Indices)
        ]
        # The value of an argument that a call leaves out.
        self.defaults = {
            n: a.default if isinstance(a, Flag | Choice) else None for n, a in arguments.items()
        }
        self.keeps_result = any(isinstance(a, Result) for a in arguments.values())
        of_k = self.operands["k"].shape if "k" in self.operands else None
        self.has_manifolds, self.has_spaces = of_k == "manifolds", of_k in SPACE_AXES
        self.has_k_by_row = of_k == BY_ROW
        is_row_op = bool(formula or paired) and not self.has_spaces
        self.broadcasts = broadcasts or is_row_op or result.startswith("batches")
        self.coupled = coupled

        # What a kernel calls each argument. All row ops share one kernel, and so one set of names.
        self.fields = {n: n for n in arguments}
        if formula:
            if len(self.vectors) > 3 or len(self.scalars) > 1:
                raise ValueError(f"the row op {name} has over three vectors, or over one scalar")
            self.fields.update(zip(self.vectors, "xyz", strict=False))
            self.fields |= dict.fromkeys(self.scalars, "scalar")

        # Each size is that of the first axis of its name, with the spaces' curvatures read first.
        self.sizing_order = sorted(self.operands, key=lambda n: n != "k" or self.has_k_by_row)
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
        return [(sizes[axis.name] if axis.name else 0) + axis.extra for axis in self.result_axes]

    def test_size(self, axis: str) -> Follows | int:
        return self._test_sizes.get(axis, Follows("columns"))


def _schema_type(argument: Argument) -> str:
    if isinstance(argument, Operand):
        return "Tensor?" if argument.optional else "Tensor"
    if isinstance(argument, Size):
        return "SymInt"
    if isinstance(argument, Number):
        return type(argument.most).__name__
    return "bool" if isinstance(argument, Flag) else "str"
