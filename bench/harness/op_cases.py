"""An op at a size, and the contenders that compute it."""

import importlib
import importlib.util
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import Graph
from fmgnn_fast.backends.reference import lorentz
from fmgnn_fast.diagnostics import baselines, parity
from fmgnn_fast.diagnostics.examples import Examples
from fmgnn_fast.op_table import TABLE
from fmgnn_fast.op_table import arguments as kinds
from fmgnn_fast.op_table.axes import Axis, Follows
from harness.comparison import Call, Comparison, Contender, Target, copies, on_backends
from harness.plan import Plan, Variant

CURVATURES = (0.0, -1.0, 1.0)

_BY_ROW = (-0.5, -1.0, -1.5)  # the curvatures that the rows take in turn
_HALF_TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps


@dataclass
class OpCase:
    op: str
    plan: Plan
    variant: Variant
    about: str
    arguments: dict[str, Any]
    result_shape: Sequence[int]
    # The arguments that the baseline takes in another form, made when it is built.
    for_baseline: Callable[[], dict[str, Any]] = field(default=dict)

    def comparison(
        self,
        passes: str,
        rivals: Sequence[str],
        targets: Sequence[Target] = (),
        extra: Sequence[Contender] = (),
    ) -> Comparison:
        """Builds the comparison.

        `passes` is forward, backward or both; `rivals` names kinds of contender.
        """
        first = next(iter(self.arguments.values()))
        inputs = [x for x in self.arguments.values() if isinstance(x, Tensor)]
        read = sum(x.nbytes for x in inputs)
        written = torch.Size(self.result_shape).numel() * first.itemsize
        # Backward reads the inputs and the incoming gradient, and writes a gradient for each input.
        moved = {"forward": read + written, "backward": 2 * read + written}
        incoming = None
        if passes != "forward":
            incoming = first.new_empty(self.result_shape).normal_()
            inputs.append(incoming)
        call = partial(_call, passes=passes, incoming=incoming, constants=_constants(self.op))

        def baseline(wrap: Callable[..., Any] = lambda function: function) -> Call:
            return call(wrap(getattr(baselines, self.op)), self.arguments | self.for_baseline())

        # A rehearsal traces the baseline, and spares itself the minutes of code generation.
        backend = "eager" if self.plan.tiny else "inductor"
        compiler = partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)
        names = self.plan.backends(self.op) + ["reference"] * ("reference" in rivals)
        contenders = [
            *on_backends(names, partial(call, _function(self.op), self.arguments)),
            *copies(moved.get(passes, sum(moved.values())), first.device),
            *extra,
        ]
        if "compiled" in rivals:
            contenders.append(Contender("compiled", "compiled", partial(baseline, compiler)))
        if "eager" in rivals:
            contenders.append(Contender("eager", "eager", baseline))
        if "geoopt" in rivals and (function := _in_geoopt(self.op)):
            contenders.append(
                Contender("geoopt", "geoopt", partial(call, function, self.arguments))
            )
        name = "forward and backward" if passes == "both" else passes
        about = f"`{self.op}` {name}, {self.variant}, {self.about}"
        k = self.arguments.get("k", "default")
        k = _BY_ROW if isinstance(k, Tensor) else k
        columns = self.result_shape[-1] if _has_columns(self.op) else 0
        check = _op_parity(self.op, self.plan, self.variant, columns, k)
        return Comparison(about, check, contenders, inputs, targets)


@cache
def _op_parity(op: str, plan: Plan, variant: Variant, columns: int, k: Any) -> Callable[[], None]:
    """Checks the value and every gradient at the timed widths, on fewer rows."""

    def check() -> None:
        rows = 5 if plan.tiny else 150
        case = parity.build(op, rows=rows, width=variant.width, columns=columns, k=k)
        if "k" in case.arguments and k is not _BY_ROW:  # numbers, as in the timed calls
            case = case.replace(k=k)
        case = case.rounded(variant.dtype)
        errors = parity.errors(parity.evaluate(case.on(plan.device)), parity.expect(case))
        for name, error in errors.items():
            limit = parity.VALUE_TOLERANCE if name == "value" else parity.GRADIENT_TOLERANCE
            if error > (limit if variant.dtype == torch.float32 else _HALF_TOLERANCE):
                raise AssertionError(f"{op}: {name} is off the reference by {error:.1e}")

    return check


def row_case(
    op: str, plan: Plan, variant: Variant, rows: int, columns: int = 100, k: float = -1.0
) -> OpCase:
    """An op on the arguments that the op table declares, with as many pairs as rows."""
    torch.manual_seed(0)
    declared, (dtype, width) = TABLE[op], variant
    each_k = CURVATURES if declared.has_spaces else k
    # Tests double the width of an op on pairs of coordinates.
    sizes = {"rows": rows, "width": width // 2 if declared.paired else width, "columns": columns}
    examples = Examples(declared, **sizes, k=each_k)

    def shape_of(axes: Sequence[Axis]) -> list[int]:
        return [
            size for a in axes for size in ([rows] if a.name == "count" else examples.shape([a]))
        ]

    # The large arguments are made where they are used, and in their own dtype.
    arguments: dict[str, Any] = {}
    for name, operand in examples.declared.items():
        shape = shape_of(operand.axes) if isinstance(operand, kinds.Operand) else []
        match operand:
            case kinds.Result() | kinds.Flag() | kinds.Choice():
                continue
            case kinds.Vectors():
                # Bounded entries keep every point inside the ball, however many there are.
                x = torch.empty(shape, dtype=dtype, device=plan.device).uniform_(-1, 1)
                x.mul_(operand.usual_norm * (3 / width) ** 0.5)
                arguments[name] = lorentz.project(x, 1.0) if operand.on_hyperboloid else x
            case kinds.Floats():
                arguments[name] = torch.full(shape, 0.1, dtype=dtype, device=plan.device)
            case kinds.Indices():
                size = examples.size(operand.into)
                arguments[name] = torch.randint(size, shape, device=plan.device)
            case kinds.Curvatures():
                arguments[name] = 1.0 if operand.squared_radius else each_k
            case kinds.Scalar() | kinds.Number():
                arguments[name] = operand.example
            case _:
                arguments[name] = examples.draw(operand).to(plan.device)
    about = f"N = {rows:,}" + f", K = {columns}" * _has_columns(op)
    about += f", k = {arguments['k']}" if "k" in arguments else ""
    return OpCase(op, plan, variant, about, arguments, shape_of(declared.result_axes))


def with_a_curvature_for_each_row(case: OpCase) -> OpCase:
    """They are all of balls, and are trained."""
    first = next(iter(case.arguments.values()))
    k = first.new_tensor(_BY_ROW).repeat(len(first))[: len(first), None].clone()
    about = f"N = {len(first):,}, a k for each row"
    return replace(case, about=about, arguments=case.arguments | {"k": k})


def aggregate_case(plan: Plan, variant: Variant, matrix: Tensor, about: str) -> OpCase:
    """The case of `aggregate` on Â, as `baselines.adjacency` gives it.

    All manifolds go in one product.
    """
    nodes, width = len(matrix), len(CURVATURES) * variant.width
    graph = Graph.from_edge_index(matrix.indices().flip(0), nodes, matrix.values().float())
    x = torch.randn(nodes, width, dtype=variant.dtype, device=plan.device)
    return OpCase(
        "aggregate",
        plan,
        variant,
        f"width {width}, {about}",
        {"x": x, "graph": graph.for_many_steps()},
        x.shape,
        lambda: {"graph": baselines.Sparse.of(matrix)},
    )


def _has_columns(op: str) -> bool:
    last = TABLE[op].result_axes[-1].name
    return last is not None and TABLE[op].test_size(last) == Follows("columns")


def _constants(op: str) -> list[str]:
    operands = TABLE[op].operands.items()
    return [
        n for n, operand in operands if isinstance(operand, kinds.Vectors) and not operand.trained
    ]


def _function(op: str) -> Callable[..., Tensor]:
    if function := TABLE[op].function:
        resolved = parity.resolve(function)
        return partial(resolved, **function.settings) if function.settings else resolved
    return lambda **arguments: parity.Case(op, arguments).call()


def _call(
    function: Callable[..., Tensor],
    arguments: dict[str, Any],
    passes: str,
    incoming: Tensor | None,
    constants: Container[str],
) -> Call:
    if passes == "forward":
        return partial(function, **arguments)
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in arguments.items()
        if isinstance(x, Tensor) and x.is_floating_point() and name not in constants
    }
    forward, wrt = partial(function, **arguments | leaves), list(leaves.values())
    if passes == "both":
        return lambda: (out := forward(), *torch.autograd.grad(out, wrt, incoming))
    # The forward pass waits for the first call, which runs on the contender's back end.
    once = cache(forward)
    return lambda: torch.autograd.grad(once(), wrt, incoming, retain_graph=True)


def _in_geoopt(op: str) -> Callable[..., Tensor] | None:
    if importlib.util.find_spec("geoopt") is None:
        return None
    return getattr(importlib.import_module("harness.in_geoopt"), op, None)
