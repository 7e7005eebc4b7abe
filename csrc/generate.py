"""Writes the C++ that follows from the op table: call structs, dispatch and test declarations.

    python generate.py FOLDER

CMake runs it (generate.cmake). It writes only plumbing, never a formula, and leaves a file alone
if its text is the same. Each call has a header of its own, so that a new or changed op rebuilds
only the units that use it.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

# As a top-level package, since fmgnn_fast itself imports torch.
sys.path.append(str(Path(__file__).resolve().parents[1] / "fmgnn_fast"))
from op_table import EVERY_OP, TABLE, Op
from op_table import arguments as d
from op_table.axes import LIMITS, Axis, row_axes

ROW_OPS = [op for op in TABLE.values() if op.formula]
MAX_MANIFOLDS = LIMITS["manifolds"][1]


class Backend(NamedTuple):
    name: str
    suffix: str  # of its source files
    context: str  # the type of a kernel's second parameter


CPU, CUDA = Backend("cpu", "cpp", "int"), Backend("cuda", "cu", "const Context&")


def camel(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def call_type(op: Op) -> str:
    return "RowCall" if op.formula else f"{camel(op.name)}Call"


def kernels(backend: Backend) -> dict[str, str]:
    """The back end's entry points, each with the type of its call."""
    return {op.kernel: call_type(op) for op in EVERY_OP.values() if backend.name in op.backends}


def source(includes: Iterable[str], namespace: str, body: Iterable[str]) -> list[str]:
    head = [f'#include "{path}"' for path in includes]
    return [*head, f"namespace {namespace} {{", *body, f"}}  // namespace {namespace}"]


# The call structs.


def operand_types(operand: d.Operand) -> tuple[str, str]:
    """Of the operand's field, and of its gradient's."""
    if isinstance(operand, d.Floats):
        return "Rows", "Rows"
    if isinstance(operand, d.Indices):
        return f"const {operand.dtype}_t*", ""
    if isinstance(operand, d.Seed):
        return "const int64_t*", ""
    if isinstance(operand, d.Record):
        return f"const {operand.fields.__name__}*", ""
    element = "double" if isinstance(operand, d.Doubles) else "void"
    return f"const {element}*", f"{element}*"


def option_field(name: str, option: d.Option) -> str:
    if isinstance(option, d.Flag):
        return f"bool {name} = {str(option.default).lower()}"
    if isinstance(option, d.Number):
        return f"{'int64_t' if isinstance(option.most, int) else 'double'} {name} = 0"
    return f"{camel(name)} {name}{{}}"


def option_fields(ops: Iterable[Op]) -> dict[str, str]:
    return {name: option_field(name, option) for op in ops for name, option in op.options.items()}


def fields(op: Op) -> dict[str, str]:
    """The C++ declaration of each field of the op's call."""
    found = {"op": "RowOp op{}"} if op.formula else {}
    found |= {size: f"int64_t {size} = 0" for size in op.size_names}
    found |= {"options": "RowOptions options{}"} if op.formula else option_fields([op])
    for name, operand in op.operands.items():
        field, (own_type, grad_type) = op.fields[name], operand_types(operand)
        found[field] = f"{own_type} {field}{{}}"
        if operand.differentiable:
            found[f"grad_{field}"] = f"{grad_type} grad_{field}{{}}"
    if op.result_into:
        return found | {"out": "int64_t* out{}"}
    return found | {"out": "Rows out{}", "grad": "Rows grad{}"}


def enum(name: str, values: Iterable[str]) -> Iterator[str]:
    values = list(values)
    yield f"enum class {name} : int {{ {', '.join(values)} }};"
    names = ", ".join(f'"{value}"' for value in values)
    yield f"constexpr std::array<std::string_view, {len(values)}> names_of({name}) {{"
    yield f"  return {{{names}}};\n}}"


def shared_types() -> dict[str, list[str]]:
    """The C++ type of each choice and record, by its name. Several ops may take one."""
    found: dict[str, list[str]] = {}
    for op in EVERY_OP.values():
        for name, lines in types_of(op).items():
            if found.setdefault(name, lines) != lines:
                raise ValueError(f"{op.name} declares {name} unlike another op: rename it")
    return found


def types_of(op: Op) -> dict[str, list[str]]:
    found = {}
    for name, argument in op.arguments.items():
        if isinstance(argument, d.Choice):
            found[camel(name)] = list(enum(camel(name), argument.values))
        elif isinstance(argument, d.Record):
            struct, members = argument.fields.__name__, ", ".join(argument.fields._fields)
            found[struct] = [f"struct {struct} {{ double {members}; }};"]
    return found


def call_struct(ops: list[Op]) -> Iterator[str]:
    """The call of one kernel. Only that of the row ops serves several."""
    members: dict[str, str] = {}
    for op in ops:
        for name, declared in fields(op).items():
            if members.setdefault(name, declared) != declared:
                raise ValueError(f"{op.name} declares {name} unlike the other row ops")
    places = {name: name for name in members if name != "options"}
    if "options" in members:
        options = option_fields(ops)
        places |= {name: f"options.{name}" for name in options}
        yield "enum class RowOp : int;  // in row_op_names.h, which few units need"
        yield f"struct RowOptions {{ {'; '.join(options.values())}; }};"
    yield f"struct {call_type(ops[0])} {{"
    yield from (f"  {member};" for member in members.values())
    yield "  template <class Visit>\n  bool with_field(std::string_view name, Visit visit) {"
    yield from (f'    if (name == "{n}") return visit({at}), true;' for n, at in places.items())
    yield "    return false;\n  }\n};"


def call_headers() -> dict[str, list[str]]:
    found = {f"types/{n}.h": source([], "fmgnn", lines) for n, lines in shared_types().items()}
    for kernel in kernels(CPU):
        ops = [op for op in EVERY_OP.values() if op.kernel == kernel]
        types = {f"generated/types/{name}.h" for op in ops for name in types_of(op)}
        found[f"calls/{kernel}.h"] = source(["calls.h", *sorted(types)], "fmgnn", call_struct(ops))
    return found


def kernel_lists() -> Iterator[str]:
    yield from (f'#include "generated/calls/{kernel}.h"' for kernel in kernels(CPU))
    for backend in CPU, CUDA:
        entries = " ".join(f"X({name}, {call})" for name, call in kernels(backend).items())
        yield f"#define FMGNN_{backend.name.upper()}_KERNELS(X) {entries}"


# The row ops' units, and the dispatch to them.


class Instance(NamedTuple):
    """A row op at one number of manifolds, which the C++ needs to know when it is compiled."""

    op: Op
    manifolds: int = 1
    shared: bool = False  # its first argument has one vector for all manifolds

    @property
    def function(self) -> str:
        return f"run_{self.op.name}_{self.manifolds}{'_shared' * self.shared}"

    @property
    def condition(self) -> str:
        tests = [f"call.op == RowOp::{self.op.name}"]
        tests += [f"call.manifolds == {self.manifolds}"] * self.op.has_manifolds
        return " && ".join(tests + ["call.manifolds_or_1 == 1"] * self.shared)

    def definition(self, backend: Backend) -> Iterator[str]:
        op, from_x = self.op, 1 if self.shared else self.manifolds
        module, function = str(op.formula).split(".")
        sizes = [self.manifolds] * op.has_manifolds + [from_x] * may_share(op)
        arguments = f"<{', '.join(map(str, sizes))}>" if sizes else ""
        shape = {
            "from_x": from_x,
            "inputs": from_x + len(op.vectors) - 1,
            "has_bias": int(any(op.operands[name].shape == "width" for name in op.vectors)),
            "outputs": 0 if op.result == "rows" else self.manifolds,
            "k_count": self.manifolds,
            "has_scalar": len(op.scalars),
            "has_lam": int("lam" in op.operands),
            "numbers_by_row": int(op.has_k_by_row),
        }
        yield f"void {self.function}(const RowCall& call, {backend.context} context) {{"
        yield f"  using Op = RowOpOf<{module}::{camel(function)}{arguments}>;"
        for name, value in shape.items():
            yield f'  static_assert(Op::{name} == {value}, "the op table says otherwise");'
        yield "  run_row_op<Op>(call, context);\n}"


def may_share(op: Op) -> bool:
    return "manifolds_or_1" in op.size_names


def instances(backend: Backend) -> Iterator[Instance]:
    for op in ROW_OPS:
        if backend.name in op.backends:
            for manifolds in range(1, MAX_MANIFOLDS + 1) if op.has_manifolds else [1]:
                if may_share(op) and manifolds > 1:
                    yield Instance(op, manifolds, shared=True)
                yield Instance(op, manifolds)


def row_units(backend: Backend) -> dict[str, list[str]]:
    """One for each file of formulas. nvcc is slow on fusion, so there each instance has one."""
    units = defaultdict(list)
    for one in instances(backend):
        module = str(one.op.formula).split(".")[0]
        alone = backend is CUDA and one.op.has_manifolds
        units[one.function.removeprefix("run_") if alone else module, module].append(one)
    return {
        name: source(
            [f"{backend.name}/row_kernel.h", f"math/{module}.h"],
            "fmgnn::FMGNN_TARGET",
            (line for one in members for line in one.definition(backend)),
        )
        for (name, module), members in units.items()
    }


def row_dispatch(backend: Backend) -> Iterator[str]:
    for one in instances(backend):
        yield f"void {one.function}(const RowCall&, {backend.context});"
    yield f"void row_op(const RowCall& call, {backend.context} context) {{"
    for one in instances(backend):
        yield f"  if ({one.condition}) return {one.function}(call, context);"
    yield f'  throw std::invalid_argument("the {backend.name} back end has no such row op");\n}}'


def product(axes: Iterable[Axis], size: Callable[[str], str]) -> str:
    """The number of entries, in C++. `size` gives the expression for a named size."""
    lengths = [f"({size(a.size_name)} + {a.extra})" if a.name else str(a.extra) for a in axes]
    return " * ".join(lengths) or "1"


def cpu_entries() -> Iterator[str]:
    """Each kernel behind the check of its indices, and the list of them for one instruction set."""
    yield "FMGNN_CPU_KERNELS(FMGNN_DECLARE_CPU_KERNEL)"
    yield from row_dispatch(CPU)
    for kernel, call in kernels(CPU).items():
        yield f"static void checked_{kernel}(const {call}& call, int threads) {{"
        for name, index in EVERY_OP[kernel].operands.items() if kernel in EVERY_OP else ():
            if isinstance(index, d.Indices):
                when = "if (call.grad.data) " * index.backward_only
                when += f"if (call.{name}) " * index.optional
                check = "check_offsets" if isinstance(index, d.Offsets) else "check_indices"
                sizes = f"{product(index.axes, 'call.{}'.format)}, call.{index.into}"
                yield f'  {when}{check}("{name}", call.{name}, {sizes}, threads);'
        yield f"  {kernel}(call, threads);\n}}"
    entries = ", ".join(f".{kernel} = checked_{kernel}" for kernel in kernels(CPU))
    others = ".name = FMGNN_TARGET_NAME, .index = &kIndexKernels"
    yield "extern const IndexKernelTable kIndexKernels;"
    yield f"extern const CpuKernels kKernels{{{others}, {entries}}};"


# The ops as csrc/tests sees them.


def test_size(op: Op, axis: str) -> str:
    if axis in ("batches", "manifolds_or_1", "rows_of_k", "rows_of_scalar"):
        return f"sizes.{axis}()"
    declared = op.test_size(axis)
    if isinstance(declared, int):
        return f"sizes.around({declared})"
    is_in_csr = any(isinstance(a, d.Offsets) and a.into == axis for a in op.operands.values())
    return f"{declared.times} * sizes.{declared.size}" + " + Sizes::kHubEdges" * is_in_csr


def test_values(op: Op, operand: d.Operand) -> str:
    """The operand's kind, and the fields that say where its values lie."""

    def within(kind: str, least: float, most: float) -> str:
        return f".kind = Kind::{kind}, .least = {least}, .most = {most}"

    match operand:
        case d.Indices():
            kind = "offsets" if isinstance(operand, d.Offsets) else operand.dtype
            return f".kind = Kind::{kind}, .into = {test_size(op, operand.into)}"
        case d.Scalar():
            return within("doubles", operand.example, operand.example)
        case d.Curvatures(hyperbolic=True):
            return within("doubles", -1, -0.75)
        case d.Curvatures(squared_radius=True):
            return within("doubles", 0.75, 0.875)
        case d.Doubles():
            return within("doubles", -1, 1)
        case d.EdgeWeights():
            return within("edge_weights", -1, 1)
        case d.Bounded():
            return within("bounded", *operand.within)
        case d.Vectors(on_hyperboloid=True):
            return ".kind = Kind::hyperboloid_points"
        case d.Lengths():
            return ".kind = Kind::lengths"
        case d.Seed():
            return ".kind = Kind::seed"
    return ".kind = Kind::floats"


def test_operand(op: Op, field: str, operand: d.Operand) -> str:
    leading, size = row_axes(operand.axes), partial(test_size, op)
    parts = [
        f'.field = "{field}"',
        f".rows = {product(operand.axes[:leading], size)}",
        f".width = {product(operand.axes[leading:], size)}",
        test_values(op, operand),
        f".repeated = {int(not leading)}",
        f".differentiable = {int(operand.differentiable)}",
        f".backward_only = {int(operand.backward_only)}",
    ]
    return f"{{{', '.join(parts)}}}"


def test_cases() -> Iterator[str]:
    yield f"using AnyCall = std::variant<{', '.join(kernels(CPU).values())}>;"
    yield "template <class Case>\nstd::vector<Case> declared_cases(const Sizes& sizes) {"
    yield "  return {"
    for op in TABLE.values():
        operands = [
            test_operand(op, op.fields[name], operand)
            for name, operand in op.operands.items()
            if not isinstance(operand, d.Result)
        ]
        call = f"{call_type(op)}{{{f'.op = RowOp::{op.name}' if op.formula else ''}}}"
        sizes = ", ".join(f'{{"{name}", {test_size(op, name)}}}' for name in op.size_names)
        options = ", ".join(f'"{name}"' for name in op.options)
        yield f'    {{.name = "{op.name}", .call = {call},'
        yield f"     .sizes = {{{sizes}}}, .options = {{{options}}},"
        yield f"     .operands = {{{', '.join(operands)}}},"
        yield f"     .result = {test_operand(op, 'out', d.Floats(op.result))},"
        yield f"     .on_cuda = {int('cuda' in op.backends)},"
        yield f"     .keeps_result = {int(op.keeps_result)}}},"
    yield "  };\n}"


def files() -> dict[str, list[str]]:
    target, names = "fmgnn::FMGNN_TARGET", "generated/row_op_names.h"
    found = {
        **call_headers(),
        "limits.h": source([], "fmgnn", [f"inline constexpr int kMaxManifolds = {MAX_MANIFOLDS};"]),
        "kernels.h": list(kernel_lists()),
        "row_op_names.h": source([], "fmgnn", enum("RowOp", (op.name for op in ROW_OPS))),
        "test_cases.h": source([names], "fmgnn::tests", test_cases()),
        "cpu/entries.cpp": source(["cpu/indices.h", "cpu/kernels.h", names], target, cpu_entries()),
        "cuda/entries.cpp": source(["cuda/context.h", names], target, row_dispatch(CUDA)),
    }
    for backend in CPU, CUDA:
        units = row_units(backend)
        found |= {f"{backend.name}/{name}.{backend.suffix}": units[name] for name in units}
    return found


def main(folder: Path) -> None:
    wanted = {folder / name: lines for name, lines in files().items()}
    for path, lines in wanted.items():
        head = [
            "// Written by csrc/generate.py from the op table.",
            *["#pragma once"] * (path.suffix == ".h"),
        ]
        text = "\n".join([*head, *lines, ""])
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    for stale in set(folder.rglob("*.*")) - set(wanted):  # CMake compiles whatever lies there
        stale.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
