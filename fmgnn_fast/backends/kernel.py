"""What a kernel back end supplies for each op."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Gradients = Sequence[Tensor | None]
# A pass on a list of the op's arguments, which in backward ends with the incoming gradient. It may
# change the list. Backward returns an entry for each argument: its gradient in its dtype, or None.
Pass = Callable[[list[Any]], Any]


def _no_backward(*args: object) -> Gradients:
    raise RuntimeError("an update or a search has no gradient")


class Kernel:
    """Both passes of an op, on the arguments of its schema in `fmgnn_fast.ops`.

    `forward(*args)` returns a fresh contiguous tensor in the dtype of the first argument.
    An op that updates its arguments returns the first, a search returns int64, and neither has a
    `backward`.
    `backward(grad, needs, *args)` returns the gradients of the leading arguments, in their order
    and shapes, in any floating dtype; where `needs` is false it may give None.
    Any argument, and `grad`, may be strided or expanded.
    """

    def __init__(
        self, forward: Callable[..., Tensor], backward: Callable[..., Gradients] = _no_backward
    ) -> None:
        self.forward, self.backward = forward, backward

    def prepare(self, values: Sequence[Any], needs: Sequence[bool] | None = None) -> Pass:
        """The pass for all calls with these shapes, strides, dtypes, devices and options.

        With `needs` it is the backward pass. It must keep no tensor of `values`.
        """
        if needs is None:
            return lambda values: self.forward(*values)
        return lambda values: needed(self.backward(values[-1], needs, *values[:-1]), needs, values)


class PreparingKernel(Kernel):
    """A kernel that works out once, in `prepare`, all that depends on no address or value."""

    def __init__(self) -> None:
        super().__init__(
            lambda *args: self.prepare(args)([*args]),
            lambda grad, needs, *args: self.prepare((*args, grad), needs)([*args, grad]),
        )


def needed(gradients: Gradients, needs: Sequence[bool], args: Sequence[Any]) -> Gradients:
    """Brings the result of `Kernel.backward` into the form that a `Pass` returns."""
    found: list[Tensor | None] = [None] * len(needs)
    for position, gradient in enumerate(gradients):
        if gradient is not None and needs[position]:
            dtype = args[position].dtype
            found[position] = gradient if gradient.dtype is dtype else gradient.to(dtype)
    return found
