"""The processes of a group, each of which holds some rows of one batch.

A shared call starts with `meet`, where they learn each other's numbers of rows. What would leave
one of them waiting later, such as another's bad input, raises there in all of them.
"""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Group: TypeAlias = dist.ProcessGroup  # a torch without `distributed` has a stub
Function = TypeVar("Function", bound=Callable[..., Any])

_FAILED = -1  # in place of a checksum
_ROUNDING = 1e-6  # by this share, two kinds of processor may differ in a number such as exp(t)


class Peers(NamedTuple):
    """Who takes part in one call. Without a group it is this process alone."""

    group: Group | None
    rank: int
    rows: tuple[int, ...]  # of each process
    needs: tuple[tuple[bool, ...], ...] = ()  # for each input, the processes that need its gradient

    @property
    def all_rows(self) -> int:
        return sum(self.rows)

    @property
    def own_rows(self) -> slice:
        first = sum(self.rows[: self.rank])
        return slice(first, first + self.rows[self.rank])

    def attached(self, x: Tensor) -> Tensor:
        """Makes `x` require a gradient if any process needs one, since backward takes them all."""
        is_left_out = not x.requires_grad and any(map(any, self.needs))
        return x.detach().requires_grad_() if is_left_out else x

    def total(self, values: Tensor) -> Tensor:
        """The sum over the processes. Its gradient is that of the sum of all their losses."""
        if self.group is None:
            return values
        return _Total.apply(self.attached(values), self.group)

    def joined(self, x: Tensor) -> Tensor:
        """The rows of all processes, by rank."""
        own = self.own_rows
        return self.total(F.pad(x, (*[0, 0] * (x.dim() - 1), own.start, self.all_rows - own.stop)))


def check_group(group: object) -> None:
    if dist.is_available() and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group must be one that this process belongs to")
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            "group must be a ProcessGroup, such as torch.distributed.group.WORLD or a mesh's "
            f"get_group(), got {type(group).__name__}"
        )


def unless_alone(group: Group | None) -> Group | None:
    """Checks the group, and returns None if it has no other process."""
    if group is None:
        return None
    check_group(group)
    return group if group.size() > 1 else None


def transports(group: Group) -> dict[str, str]:
    """For each type of device that the group serves, its back end, as in `{"cuda": "nccl"}`."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def check_served(x: Tensor, group: Group) -> None:
    if x.device.type not in transports(group):
        served = " and ".join(transports(group))
        raise ValueError(f"the group serves {served}, got a tensor on {x.device}")


def sharing_errors(group: Group | None) -> contextlib.AbstractContextManager[None]:
    """Encloses the checks that come before `meet`. Their error is raised in every process."""
    return contextlib.nullcontext() if group is None else _sharing_errors(group)


def meet(group: Group, inputs: Sequence[Tensor], alike: Mapping[str, object]) -> Peers:
    """Waits for the other processes of the group.

    Args:
        group: has two or more processes.
        inputs: what may need a gradient. The first holds this process's rows.
        alike: what all processes must agree on, by the names that an error should give.
    """
    first = inputs[0]
    with sharing_errors(group):
        check_served(first, group)
    precision = torch.promote_types(first.dtype, torch.float32)
    alike = {**alike, "the precision": precision, "the type of device": first.device.type}
    is_recording = torch.is_grad_enabled()
    needs = sum((is_recording and x.requires_grad) << bit for bit, x in enumerate(inputs))
    checksum = zlib.crc32(repr(alike).encode())
    checksums, rows, recording, all_needs = _roll_call(group, checksum, len(first), needs)
    if _FAILED in checksums or len(set(checksums)) > 1:
        _check_alike(_from_each(group, alike))
    if any(all_needs) and not all(recording):
        raise RuntimeError(
            f"process {recording.index(0)} of the group has gradients switched off, "
            "but the backward pass of the others needs it"
        )
    by_input = (tuple(bool(one >> bit & 1) for one in all_needs) for bit in range(len(inputs)))
    return Peers(group, group.rank(), tuple(rows), tuple(by_input))


def uncompiled(function: Function) -> Function:
    """Keeps the compiler out of a function that waits for others, which it would cut to bits."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def check_first_derivative() -> None:
    """Raises in a backward pass that is itself to be differentiated."""
    if torch.is_grad_enabled():
        raise RuntimeError("a call that is shared over a group has no second derivative")


def summed(values: Tensor, group: Group | None) -> Tensor:
    values = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(values, group=group)
    return values


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return summed(values, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        check_first_derivative()
        return summed(grads[0], ctx.group), None


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str


@contextlib.contextmanager
def _sharing_errors(group: Group) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Any other type may not pickle, or may take other arguments.
        kind = next((k for k in (TypeError, ValueError) if isinstance(error, k)), RuntimeError)
        _roll_call(group, _FAILED)
        _from_each(group, _Failure(kind, str(error)))
        raise


def _roll_call(group: Group, checksum: int, rows: int = 0, needs: int = 0) -> list[list[int]]:
    """The checksums, rows, gradient modes and needs of all processes."""
    devices = transports(group)
    device = "cpu" if "cpu" in devices else next(iter(devices))  # the host need not wait for a GPU
    own = torch.tensor([checksum, rows, int(torch.is_grad_enabled()), needs], device=device)
    found = own.new_empty(group.size(), len(own))
    dist.all_gather(list(found), own, group=group)
    return found.T.tolist()


def _from_each(group: Group, own: object) -> list[Any]:
    found: list[Any] = [None] * group.size()
    dist.all_gather_object(found, own, group=group)
    return found


def _check_alike(answers: list[Any]) -> None:
    for rank, answer in enumerate(answers):
        if isinstance(answer, _Failure):
            raise answer.kind(f"in process {rank} of the group: {answer.message}")
    for rank, answer in enumerate(answers):
        for name, first in answers[0].items():
            other = answer.get(name)
            are_numbers = isinstance(first, float) and isinstance(other, float)
            is_close = are_numbers and math.isclose(first, other, rel_tol=_ROUNDING)
            if not is_close and repr(first) != repr(other):
                raise ValueError(
                    f"{name} must be the same in all processes of the group, "
                    f"got {first} in process 0 and {other} in process {rank}"
                )
