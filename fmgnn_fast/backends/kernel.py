"""What a kernel back end supplies for each op."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Gradients = Sequence[Tensor | None]


class Kernel(NamedTuple):
    """Both passes of an op, on the arguments of its schema in `fmgnn_fast.ops`.

    `forward(*args)` returns a fresh contiguous tensor in the dtype of the first argument.
    `backward(grad, needs, *args)` returns the gradients of the leading arguments, in their order
    and shapes, in any floating dtype; where `needs` is false it may give None.
    Any argument, and `grad`, may be strided or expanded.
    """

    forward: Callable[..., Tensor]
    backward: Callable[..., Gradients]
