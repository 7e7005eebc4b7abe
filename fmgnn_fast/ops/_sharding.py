"""Runs a call that has DTensors on each process's part of them, by its rule in the op table.

torch's `register_sharding` would serve only the registered kernels. The reference, the second
derivatives and the steps between the kernels would be left to torch's rules, which gather an uneven
shard to reshape it, and refuse plain tensors. So the arguments are made local before all of those.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._shards import any_sharded, check_replicated, is_sharded, placed, whole
from fmgnn_fast.graph import Graph
from fmgnn_fast.op_table import EVERY_OP, TABLE, Op
from fmgnn_fast.op_table.sharding import Layout, Rule, rule_of_op, rules_of_functions
from fmgnn_fast.ops._precision import widened

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
# An axis's name, and which of the dimensions that it stands for. They count up to the last, 0.
Label = tuple[str | None, int]

_FUNCTION_RULES = rules_of_functions(EVERY_OP.values())
_OP_RULES = {name: rule_of_op(op) for name, op in TABLE.items()}


def takes_shards(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Lets a public function take DTensors, by the rule of its name."""
    package = function.__module__.split(".")[1]
    return takes_shards_as(f"{package}.{function.__name__}")(function)


def takes_shards_as(
    name: str,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Lets a function take DTensors, by the rule of a public one whose arguments it shares."""
    rule = _FUNCTION_RULES[name]

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            if any_sharded(args) or (kwargs and any_sharded(kwargs.values())):
                call = inspect.signature(function).bind(*args, **kwargs)
                call.apply_defaults()
                return on_shards(rule, function, dict(call.arguments))
            return function(*args, **kwargs)

        # The compiler keeps only a few programs for each code object, so the functions share none.
        checked.__code__ = checked.__code__.replace(co_name=function.__name__)
        return functools.wraps(function)(checked)

    return decorate


def op_on_shards(op: Op, run: Callable[..., Tensor], args: Sequence[Any]) -> Tensor:
    """`run(*args)`, for the arguments of an op's schema."""
    given = dict(zip(op.arguments, args, strict=True))
    return on_shards(_OP_RULES[op.name], lambda **local: run(*local.values()), given)


def on_shards(rule: Rule, function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`function(**given)`, as a DTensor or as a named tuple of them."""
    for name in rule.random:
        if _is_set(given.get(name)):
            raise ValueError(
                f"{rule.name} has no dropout on DTensors, since each process would draw by itself: "
                "call it on the tensors of to_local()"
            )
    if rule.takes_group and given.get("group") is not None:
        raise ValueError("group must be None for DTensors, whose mesh says who holds the rows")
    part = _Part(rule, given)
    if part.may_mix_batches(given):
        tensors = {name: x for name, x in given.items() if _is_ordinary(x)}
        for name, x in tensors.items():
            _checks.check_dense(name, x)
        check_replicated(tensors, part.mesh)
    local = {name: part.of_argument(name, value) for name, value in given.items()}
    if rule.exclusions and given.get(rule.exclusions) is not None and part.divides("rows"):
        local[rule.exclusions] = part.of_exclusions(rule.exclusions, given)
    if rule.takes_group and any(part.cuts):
        local["group"] = part.mesh.get_group([*map(bool, part.cuts)].index(True))
    if any(part.cuts) and given.get("reduction") in rule.reductions:
        terms = part.joined(function(**local | {"reduction": "none"}))
        total = placed(widened(terms).sum(), part.mesh)  # `item` reads one term of a pending sum
        return (total / terms.numel() if given["reduction"] == "mean" else total).to(terms.dtype)
    out = function(**local)
    return part.joined(out) if isinstance(out, Tensor) else type(out)(*map(part.joined, out))


class _Part:
    """This process's part of one call.

    Each dimension of the mesh cuts one labelled dimension of the call, or none. It follows the
    first argument that it shards along a divisible one, and the other arguments are moved to match.
    """

    def __init__(self, rule: Rule, given: dict[str, Any]) -> None:
        self.rule, self.mesh = rule, _mesh_of(given)
        self.labels = {
            name: _labels(rule.layouts[name], value.dim())
            for name, value in given.items()
            if name in rule.layouts and _is_ordinary(value)
        }
        self.sizes = self._agreed_sizes(given)
        # A dimension that is only broadcast, or that the call cannot be divided along, has no cut.
        divisible = self._divisible(given)
        self.cuttable = {
            name: [
                label if label in divisible and size == self.sizes[label] else None
                for label, size in zip(labels, given[name].shape, strict=True)
            ]
            for name, labels in self.labels.items()
        }
        self.cuts: list[Label | None] = []
        for axis in range(self.mesh.ndim):
            is_full = rule.takes_group and any(self.cuts)  # a group is one dimension of the mesh
            self.cuts.append(None if is_full else self._cut(given, axis))

    def divides(self, axis: str) -> bool:
        return any(cut is not None and cut[0] == axis for cut in self.cuts)

    def may_mix_batches(self, given: dict[str, Any]) -> bool:
        """Whether the call looks like one of FSDP2's parameters with each process's own batch.

        It does if it gathers a shard, or if a sharded parameter follows a plain first argument.
        """
        starts_plain = not is_sharded(next(iter(given.values())))
        for name, x in given.items():
            if is_sharded(x) and any(one.is_shard() for one in x.placements):
                stays = list(x.placements) == self._placements(self.cuttable.get(name, []))
                if not stays or (starts_plain and isinstance(x, torch.nn.Parameter)):
                    return True
        return False

    def of_argument(self, name: str, value: Any) -> Any:
        if isinstance(value, Graph) and not value._has_constant_weights():
            return value.with_weights(self._of_tensor(name, value.edge_weight(), []))
        if isinstance(value, list | tuple):  # of curvatures
            return [self.of_argument(name, one) for one in value]
        if not _is_ordinary(value):
            return value
        local = self._of_tensor(name, value, self.cuttable.get(name, []))
        is_trained = value.requires_grad or isinstance(value, torch.nn.Parameter)
        if name == "k" and is_trained and not local.requires_grad:
            return torch.nn.Parameter(local, False)  # only a trained `k` may pass 0 in `lorentz`
        return local

    def of_exclusions(self, name: str, given: dict[str, Any]) -> Tensor:
        """The pairs whose row is this process's, with the rows numbered as it holds them."""
        first, pairs = next(iter(given)), whole(given[name])
        _checks.check_index_pairs(name, pairs, "P")
        _checks.check_device(name, pairs.device, first, given[first])
        rows, columns = _checks.unwrapped(pairs)
        shape = given[first].shape[:-1]
        # Every process checks all pairs, so that all of them raise the error.
        _checks.check_index_range(f"{name}[0]", rows, shape.numel())
        _checks.check_index_range(f"{name}[1]", columns, self.sizes.get(("columns", 0), 0))
        numbers = torch.arange(shape.numel(), device=pairs.device)
        own = self._of_tensor(name, numbers.view(shape), self.cuttable[first][:-1]).flatten()
        places = torch.full_like(numbers, -1).index_copy(0, own, numbers[: len(own)])[rows]
        return torch.stack([places, columns.long()])[:, places >= 0]

    def joined(self, local: Tensor) -> Tensor:
        """The whole result, of which this process has computed `local`."""
        from torch.distributed.tensor import DTensor

        labels = self._result_labels(local.dim())
        shape = list(local.shape)
        for cut in self.cuts:
            if cut is not None:
                shape[labels.index(cut)] = self.sizes[cut]
        strides = [math.prod([max(n, 1) for n in shape[i + 1 :]]) for i in range(len(shape))]
        placements = self._placements(labels)
        out = DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=(*strides,)
        )
        # Unlike `from_local`, `redistribute` has a backward pass that can be differentiated.
        return out.redistribute(self.mesh, placements) if out.requires_grad else out

    def _of_tensor(self, name: str, value: Tensor, labels: list[Any]) -> Tensor:
        from torch.distributed.tensor import Partial

        placements = self._placements(labels)
        if not is_sharded(value):
            is_summed = value.requires_grad and any(self.cuts)
            if not (is_summed or any(one.is_shard() for one in placements)):
                return value
            _checks.check_dense(name, value)
        of_gradient = [
            Partial() if cut is not None and one.is_replicate() else one
            for cut, one in zip(self.cuts, placements, strict=True)
        ]
        return placed(value, self.mesh, placements).to_local(grad_placements=of_gradient)

    def _placements(self, labels: list[Any]) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [
            Shard(labels.index(cut)) if cut is not None and cut in labels else Replicate()
            for cut in self.cuts
        ]

    def _agreed_sizes(self, given: dict[str, Any]) -> dict[Label, int]:
        """Each label's size, or -1 if the arguments differ in it.

        That dimension is then gathered, so the function raises its own error in every process.
        """
        sizes: dict[Label, int] = {}
        for name, labels in self.labels.items():
            for label, size in zip(labels, given[name].shape, strict=True):
                if size != 1 or not self.rule.layouts[name].broadcasts:
                    sizes[label] = size if sizes.get(label, size) == size else -1
        return {label: sizes.get(label, 1) for labels in self.labels.values() for label in labels}

    def _divisible(self, given: dict[str, Any]) -> list[Label]:
        for name, value in given.items():
            # Nothing is known of the axes of a `Graph` for a tensor, or of torch's `CausalBias`.
            if isinstance(value, Tensor) and not _is_ordinary(value):
                return []
            if isinstance(value, Graph) and name in self.rule.layouts:
                return []
        tied = [
            axis for n, axes in self.rule.ties.items() if _is_set(given.get(n)) for axis in axes
        ]
        return [one for one in self.sizes if self.rule.is_divisible(one[0]) and one[0] not in tied]

    def _cut(self, given: dict[str, Any], mesh_axis: int) -> Label | None:
        from torch.distributed.tensor import Shard

        for name, labels in self.cuttable.items():
            placement = given[name].placements[mesh_axis] if is_sharded(given[name]) else None
            if type(placement) is Shard and labels[placement.dim] is not None:
                return labels[placement.dim]
        return None

    def _result_labels(self, rank: int) -> list[Label]:
        """An axis along which arguments broadcast has as many dimensions as they give it."""
        layouts = self.rule.layouts.values()
        broadcast = [axis for layout in layouts if layout.broadcasts for axis in layout.axes]
        found: list[Label] = []
        for axis in self.rule.result:
            is_given = axis is not None and axis in broadcast
            count = len([label for label in self.sizes if label[0] == axis]) if is_given else 1
            found += [(axis, place) for place in range(1 - count, 1)]
        # A single number may have more dimensions than the points, and add none to the result.
        return found[max(len(found) - rank, 0) :] if broadcast else found


def _labels(layout: Layout, rank: int) -> list[Label]:
    named = [(axis, 0) for axis in layout.axes]
    if not layout.broadcasts:
        return (named + [(None, 0)] * rank)[:rank]
    labels = [(layout.axes[0], place) for place in range(len(named) - rank, 0)] + named
    return labels[len(labels) - rank :]


def _mesh_of(given: dict[str, Any]) -> Any:
    (first, mesh), *others = [(n, x.device_mesh) for n, x in given.items() if is_sharded(x)]
    for name, other in others:
        if other != mesh:
            raise ValueError(f"{name} must be on the mesh of {first}, {mesh}, got {other}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"{first} lies on a mesh that this process is no part of, {mesh}")
    return mesh


def _is_ordinary(value: object) -> bool:
    """Whether it is a DTensor, or a tensor whose class changes nothing in torch."""
    return is_sharded(value) or (isinstance(value, Tensor) and _checks.is_plain_type(type(value)))


def _is_set(value: object) -> bool:
    return isinstance(value, Tensor) or bool(value)
