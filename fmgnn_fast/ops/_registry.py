"""Joins each op of the table to the dispatcher and to autograd."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fmgnn_fast import _checks, backends
from fmgnn_fast._checks import is_plain, is_transformed
from fmgnn_fast._shards import any_sharded
from fmgnn_fast._torch_internals import any_requires_grad, below_autograd
from fmgnn_fast.backends.reference import function_of
from fmgnn_fast.op_table import TABLE, Op
from fmgnn_fast.ops import _debug, _released_schemas
from fmgnn_fast.ops._derivatives import differentiate, is_beyond_kernels
from fmgnn_fast.ops._launch import checked_pass, launch
from fmgnn_fast.ops._sharding import op_on_shards
from fmgnn_fast.ops._validation import check_arguments, check_indices

_library = torch.library.Library("fmgnn_fast", "DEF")


def define_op(op: Op) -> Callable[..., Tensor]:
    """Register an op, and return the function that runs it on the arguments of its schema.

    The kernels give first derivatives in reverse mode. Every other derivative is taken through
    the reference, so that none is silently wrong. The dispatcher costs more than a small kernel,
    so a plain call, of which it would only pass on the arguments, goes around it.
    """
    name, formula = op.name, function_of(op)
    bilinear, keeps_result = op.bilinear, op.keeps_result
    forward_op, backward_op = _register(op)
    tensor_count = len(op.arguments) - len(op.options)

    def on_reference(*args: Any) -> Tensor:
        if op.formula or op.paired:  # `row_op` leaves this to the launch
            given = zip(op.arguments, args, strict=True)
            _checks.check_floats(**{n: x for n, x in given if n in op.vectors and x is not None})
        check_arguments(op, args)
        check_indices(op, args)
        return formula(*args)

    def compare(what: str, found: Tensor, expected: Tensor, grad: Tensor | None = None) -> None:
        # The error names a row, and a batch is mostly of one.
        if op.result_axes[0].name == "batches" and found.dim() == 3:
            found, expected = found.flatten(0, 1), expected.flatten(0, 1)
        _debug.compare(what, found, expected, grad)

    def dispatched(backend: str, *args: Any) -> Tensor:
        out = below_autograd(forward_op, backend, *args)
        if _debug.enabled and not torch.compiler.is_compiling():
            with torch.no_grad():
                compare(f"the result of {name} on {backend}", out, formula(*args))
        return out

    def dispatched_backward(
        backend: str, grad: Tensor, needs: Sequence[bool], args: Sequence[Any]
    ) -> Sequence[Tensor]:
        found = backward_op(backend, grad, needs, *args)
        if _debug.enabled and not torch.compiler.is_compiling():
            expected = differentiate(formula, grad, needs, args)
            for label, *pair in zip(compress(op.arguments, needs), found, expected, strict=True):
                what = f"the gradient of {name}'s {label} on {backend}"
                compare(what, pair[0], pair[1], grad)
        return found

    def directly(backend: str, values: list[Any], needs: Sequence[bool] | None = None) -> Any:
        """A plain call's result, or None if it must go through the dispatcher after all."""
        if _debug.enabled:
            return None
        try:
            run = checked_pass(op, backend, values, needs)
        # Some tensors have no storage until the dispatcher gives them one, such as the zeros
        # that are the gradient of `sgn`. For any other, the error comes again from there.
        except RuntimeError:
            return None
        return run(values)

    def forward(ctx: Any, *given: Any) -> Tensor:
        # The compiler leaves out `ctx` if there are as many parameters as arguments, `*` or not.
        backend, args = given[0], given[1:]
        ctx.backend, ctx.options = backend, args[tensor_count:]
        first, *others = args[:tensor_count]
        # `jit.trace` looks in here too, and must see the same ops with and without gradients.
        if bilinear and not ctx.needs_input_grad[2] and not torch.jit.is_tracing():
            first = first.new_empty(()).expand(first.shape)
        if torch.compiler.is_compiling():
            out = forward_op(backend, *args)
        elif not is_plain(args) or (out := directly(backend, [*args])) is None:
            out = dispatched(backend, *args)
        if keeps_result:
            others[-1] = out
        ctx.save_for_backward(first, *others)
        return out

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args, needs = (*ctx.saved_tensors, *ctx.options), ctx.needs_input_grad[1:]
        values = [*args, grad]
        if is_beyond_kernels(grad):
            found = differentiate(on_reference, grad, needs, args)
        elif is_plain(values) and (gradients := directly(ctx.backend, values, needs)):
            return None, *gradients
        else:
            found = dispatched_backward(ctx.backend, grad, needs, args)
        grads = iter(found)
        return None, *(next(grads) if need else None for need in needs)

    # The class's name shows in `grad_fn` and in profiles.
    function: Any = type(
        name.title().replace("_", ""),
        (torch.autograd.Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(backward)},
    )

    def with_autograd(backend: str, *args: Any) -> Tensor:
        """The op's autograd kernel.

        An exported program enters here, since it calls the op without the Function.
        """
        if is_transformed():
            return on_reference(*args)
        if is_grad_enabled() and any_requires_grad(*args):
            return function.apply(backend, *args)
        return dispatched(backend, *args)

    _library.impl(_overloaded(name, op), with_autograd, "Autograd")

    def run(*args: Any) -> Tensor:
        backend = backends.backend_for(args[0], name)
        if backend != "reference" and is_plain(args):
            if is_grad_enabled() and any_requires_grad(*args):
                return function.apply(backend, *args)
            if (out := directly(backend, [*args])) is not None:
                return out
        if any_sharded(args):
            return op_on_shards(op, run, args)
        if backend == "reference" or is_transformed():
            return on_reference(*args)
        if torch.compiler.is_dynamo_compiling():
            return function.apply(backend, *_with_repeats_viewed(args))
        # A trace must record the same call whether or not a gradient is needed.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return function.apply(backend, *args)
        return with_autograd(backend, *args)

    return run


def _with_repeats_viewed(args: Sequence[Any]) -> list[Any]:
    """The compiler refuses a Function that gets one tensor twice, as in self-attention."""
    found: list[Any] = []
    for arg in args:
        earlier = [x for x in found if isinstance(x, Tensor)]
        is_repeat = isinstance(arg, Tensor) and any(arg is x for x in earlier)
        found.append(arg.view_as(arg) if is_repeat else arg)
    return found


def _register(op: Op) -> tuple[Callable[..., Tensor], Callable[..., list[Tensor]]]:
    def forward(backend: str, *args: Any) -> Tensor:
        return launch(op, backend, args)

    def backward(backend: str, grad: Tensor, needs: list[bool], *args: Any) -> list[Tensor]:
        return list(compress(launch(op, backend, args, grad, needs), needs))

    def fake_forward(backend: str, *args: Any) -> Tensor:
        check_one_device(op, args)
        dtype = torch.float64 if op.wide_result else args[0].dtype
        return args[0].new_empty(op.result_shape(op.sizes_of(args)), dtype=dtype)

    def fake_backward(backend: str, grad: Tensor, needs: list[bool], *args: Any) -> list[Tensor]:
        check_one_device(op, (*args, grad))
        return [arg.new_empty(arg.shape) for arg, need in zip(args, needs, strict=True) if need]

    of_backward = f"(str backend, Tensor grad, bool[] needs, {op.schema}) -> Tensor[]"
    return (
        register(op.name, op, f"(str backend, {op.schema}) -> Tensor", forward, fake_forward),
        register(f"{op.name}_backward", op, of_backward, backward, fake_backward),
    )


def register(
    name: str, op: Op, signature: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """Define a pass of an op, and return it as it stands in `torch.ops`."""
    overloaded = _overloaded(name, op)
    _library.define(overloaded + signature)
    _library.impl(overloaded, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fmgnn_fast::{overloaded}", fake, lib=_library)
    return getattr(getattr(torch.ops.fmgnn_fast, name), op.overload)


def _overloaded(name: str, op: Op) -> str:
    return f"{name}.{op.overload}".removesuffix(".default")


def check_one_device(op: Op, args: Sequence[Any]) -> None:
    """Raises unless all tensors lie on one device.

    One meta tensor sends a call to the fake kernel, whose result would be unwritten memory.
    """
    names = (*op.arguments, "grad")
    for name, value in zip(names, args, strict=False):
        if isinstance(value, Tensor):
            _checks.check_device(name, value.device, names[0], args[0])


RUN = {name: define_op(op) for name, op in TABLE.items()}
_released_schemas.register(_library)
