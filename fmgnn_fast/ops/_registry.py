"""Joins an op's back ends to the dispatcher and to autograd, in the same way for every op."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import backends
from fmgnn_fast._checks import is_transformed
from fmgnn_fast.backends import reference
from fmgnn_fast.ops import _debug

_library = torch.library.Library("fmgnn_fast", "DEF")


def define_op(
    name: str,
    arguments: str,
    result_shape: Callable[..., Sequence[int]],
    *,
    bilinear: bool = False,
    formula: Callable[..., Tensor] | None = None,
) -> Callable[..., Tensor]:
    """Register an op, and return the function that runs it on checked arguments.

    `arguments` is its schema, tensors first. The kernels give first derivatives in reverse mode;
    every other derivative is taken through the reference, so that none is silently wrong.
    An op that is `bilinear` in its first two arguments keeps the first only if the second needs
    a gradient. `formula` is its reference, by default the function of that name.
    """
    formula = formula or getattr(reference, name)
    forward_op, backward_op = _register(name, arguments, result_shape)
    tensor_count = arguments.count("Tensor")
    labels = [argument.split()[-1] for argument in arguments.split(",")]
    public_name = name if name in (*backends.OPS, *backends.METHODS) else None

    def below_autograd(*args: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return forward_op(*args)

    def forward(ctx: Any, backend: str, *args: Any) -> Tensor:
        ctx.backend, ctx.options = backend, args[tensor_count:]
        first, *others = args[:tensor_count]
        if bilinear and not ctx.needs_input_grad[2]:
            first = first.new_zeros(()).expand(first.shape)
        ctx.save_for_backward(first, *others)
        if torch.compiler.is_compiling():
            return forward_op(backend, *args)
        out = below_autograd(backend, *args)
        if _debug.enabled:
            _debug.compare(f"the result of {name} on {backend}", out, formula(*args))
        return out

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args, needs = (*ctx.saved_tensors, *ctx.options), ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or is_transformed():
            found = _differentiate(formula, grad, needs, args)
        else:
            found = backward_op(ctx.backend, grad, needs, *args)
            if _debug.enabled and not torch.compiler.is_compiling():
                expected = _differentiate(formula, grad, needs, args)
                for label, *pair in zip(compress(labels, needs), found, expected, strict=True):
                    what = f"the gradient of {name}'s {label} on {ctx.backend}"
                    _debug.compare(what, pair[0], pair[1], grad)
        grads = iter(found)
        return None, *(next(grads) if need else None for need in needs)

    # The class's name shows in `grad_fn` and in profiles.
    function: Any = type(
        name.title().replace("_", ""),
        (torch.autograd.Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(backward)},
    )

    def with_autograd(backend: str, *args: Any) -> Tensor:
        """For an exported program, which calls the op without the Function around it."""
        if is_transformed():
            return formula(*args)
        if torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in args):
            return function.apply(backend, *args)
        return below_autograd(backend, *args)

    _library.impl(name, with_autograd, "Autograd")

    def run(*args: Any) -> Tensor:
        backend = backends.backend_for(args[0], public_name)
        if backend == "reference" or is_transformed():
            return formula(*args)
        return function.apply(backend, *args)

    return run


def _register(
    name: str, arguments: str, result_shape: Callable[..., Sequence[int]]
) -> tuple[Callable[..., Tensor], Callable[..., list[Tensor]]]:
    def forward(backend: str, *args: Any) -> Tensor:
        return backends.kernel(backend, name).forward(*args)

    def backward(backend: str, grad: Tensor, needs: list[bool], *args: Any) -> list[Tensor]:
        grads: Any = backends.kernel(backend, name).backward(grad, needs, *args)
        return [grads[i].to(args[i].dtype) for i, need in enumerate(needs) if need]

    def fake_forward(backend: str, *args: Any) -> Tensor:
        return args[0].new_empty(result_shape(*args))

    def fake_backward(backend: str, grad: Tensor, needs: list[bool], *args: Any) -> list[Tensor]:
        return [arg.new_empty(arg.shape) for arg, need in zip(args, needs, strict=True) if need]

    def register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        op_name = _library.define(schema)
        _library.impl(op_name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fmgnn_fast::{op_name}", fake, lib=_library)
        return getattr(torch.ops.fmgnn_fast, op_name).default

    backward_schema = f"{name}_backward(str backend, Tensor grad, bool[] needs, {arguments})"
    return (
        register(f"{name}(str backend, {arguments}) -> Tensor", forward, fake_forward),
        register(f"{backward_schema} -> Tensor[]", backward, fake_backward),
    )


def _differentiate(
    formula: Callable[..., Tensor], grad: Tensor, needs: Sequence[bool], args: Sequence[Any]
) -> Sequence[Tensor]:
    """The needed gradients, themselves differentiable."""

    def of_needed(*needed: Tensor) -> Tensor:
        rest = iter(needed)
        return formula(*(next(rest) if need else a for a, need in zip(args, needs, strict=True)))

    needed = (arg for arg, need in zip(args, needs, strict=True) if need)
    return torch.func.vjp(of_needed, *needed)[1](grad)
