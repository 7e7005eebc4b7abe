"""What a kernel back end supplies for each op."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Gradients = Sequence[Tensor | None]


def _no_backward(*args: object) -> Gradients:
    raise RuntimeError("an op that updates its arguments has no gradient")


class Kernel(NamedTuple):
    """Both passes of an op, on the arguments of its schema in `fmgnn_fast.ops`.

    `forward(*args)` returns a fresh contiguous tensor in the dtype of the first argument.
    An op that updates its arguments returns the first, and has no `backward`.
    `backward(grad, needs, *args)` returns the gradients of the leading arguments, in their order
    and shapes, in any floating dtype; where `needs` is false it may give None.
    Any argument, and `grad`, may be strided or expanded.
    """

    forward: Callable[..., Tensor]
    backward: Callable[..., Gradients] = _no_backward
