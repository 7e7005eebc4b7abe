"""Each op's sharding rule: the axes along which processes can divide a call among themselves.

An axis of the result is divisible if each entry along it depends only on the same entry of every
argument that has the axis. An argument that lacks it is needed whole, and its gradient is a sum.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .arguments import Doubles, Flag, Indices, Operand, Seed
from .axes import INDEPENDENT_AXES, parse_shape
from .declaration import Function, Op

Names = tuple[str | None, ...]


class Layout(NamedTuple):
    """The names of an argument's dimensions, from the first one on.

    One that `broadcasts` is matched from the last dimension. Its first axis then stands for any
    number of dimensions, and a size of 1 for every size.
    """

    axes: Names
    broadcasts: bool = False


@dataclass
class Rule:
    """How the calls of an op, or of a public function, are divided.

    An argument that has no layout is needed whole.
    """

    name: str
    layouts: Mapping[str, Layout]
    result: Names
    coupled: tuple[str, ...] = ()
    # The axes whose positions an argument names or counts, if it is given.
    ties: Mapping[str, Names] = field(default_factory=dict)
    random: tuple[str, ...] = ()  # the arguments that make the result random
    exclusions: str | None = None  # the argument `[2, E]` that pairs rows with columns
    reductions: tuple[str, ...] = ()  # the values of `reduction` that leave one number
    takes_group: bool = False  # its processes work together, as the `group` that it is given

    def is_divisible(self, axis: str | None) -> bool:
        return axis in self.result and axis in INDEPENDENT_AXES and axis not in self.coupled


def _names(shape: str) -> Names:
    return tuple(None if axis.extra else axis.name for axis in parse_shape(shape))


def _ties(op: Op) -> dict[str, Names]:
    found: dict[str, Names] = {}
    for name, declared in op.arguments.items():
        if isinstance(declared, Indices):
            found[name] = declared.into, *(axis.name for axis in declared.axes if axis.extra)
        elif isinstance(declared, Flag) and declared.counts:
            found[name] = (declared.counts,)
    return found


def rule_of_op(op: Op) -> Rule:
    layouts = {
        name: Layout(_names(operand.shape), any(axis.may_be_one for axis in operand.axes))
        for name, operand in op.operands.items()
    }
    seeds = tuple(name for name, operand in op.operands.items() if isinstance(operand, Seed))
    return Rule(op.name, layouts, _names(op.result), op.coupled, _ties(op), seeds)


def rule_of_function(name: str, op: Op) -> Rule:
    """The op's rule, for its arguments in the form in which users give them."""
    own, function = rule_of_op(op), op.function or Function(name)
    renamed = function.renamed
    rank = len(next(iter(op.operands.values())).axes)

    def layout(operand: Operand) -> Layout:
        axes = _names(operand.shape)
        if axes[0] != own.result[0]:
            return Layout(axes)
        if isinstance(operand, Doubles):  # it broadcasts against the points, as in `[..., 1]`
            return Layout(axes + (None,) * (rank - len(axes)), True)
        return Layout(axes, op.broadcasts)

    return Rule(
        name,
        {renamed.get(n, n): layout(operand) for n, operand in op.operands.items()},
        own.result,
        () if function.takes_group else own.coupled,
        own.ties,
        tuple(renamed.get(n, n) for n in own.random),
        "exclude" if "excluded" in op.operands else None,
        function.reductions,
        function.takes_group,
    )


def _composite(name: str, result: str, broadcasts: bool = False, **shapes: str) -> Rule:
    layouts = {argument: Layout(_names(shape), broadcasts) for argument, shape in shapes.items()}
    return Rule(name, layouts, _names(result))


_MEANS = {"x": "batches points width", "weights": "batches rows points"}
# These functions take several steps, so their arguments and result are not those of one op.
_COMPOSITES = [
    _composite("ops.midpoint", "batches rows width", True, **_MEANS),
    _composite("lorentz.centroid", "batches rows width", True, **_MEANS),
    _composite("ops.product_cdist", "rows columns", x="rows", y="columns"),
    _composite("ops.ranks", "count", pairs="2 count"),
    _composite("ops.coreset_pool", "graphs landmarks"),
]


def rules_of_functions(ops: Iterable[Op]) -> dict[str, Rule]:
    found = {name: rule_of_function(name, op) for op in ops for name in op.public_functions}
    return found | {rule.name: rule for rule in _COMPOSITES}
