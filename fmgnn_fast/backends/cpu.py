"""The `cpu` back end: the SIMD kernels of csrc/cpu."""

import functools
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from fmgnn_fast import _C
from fmgnn_fast.backends import METHODS, native, reference
from fmgnn_fast.backends.kernel import Gradients, Kernel
from fmgnn_fast.backends.native import address, fresh, fresh_if, zero_gradients

_SUPPORTED = _C.instruction_sets()
instruction_set = os.environ.get("FMGNN_CPU_ISA") or _SUPPORTED[0]
if instruction_set not in _SUPPORTED:
    raise ValueError(
        f"FMGNN_CPU_ISA must be one of {', '.join(_SUPPORTED)} on this processor, "
        f"got {instruction_set!r}"
    )


def unavailable_reason(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "it takes CPU tensors only"


def _launch(name: str, device: torch.device, *fields: object) -> None:
    getattr(_C, name)((instruction_set, torch.get_num_threads()), *fields)


def _call(name: str, *fields: object) -> None:
    native.call(_launch, name, _DEVICE, *fields)


def _pair_call(x: Tensor, pairs: Tensor, k: Tensor | None, *rest: object) -> None:
    _call("pair_sqdist", *x.shape, pairs.shape[1], x, address(pairs), address(k), *rest)


def _pair_sqdist(x: Tensor, pairs: Tensor, k: Tensor | None) -> Tensor:
    out = fresh(x, pairs.shape[1:])
    if out.numel():
        _pair_call(x, pairs, k, out, None, None, 0)
    return out


def _pair_sqdist_backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, pairs: Tensor, k: Tensor
) -> Gradients:
    if not grad.numel():
        return zero_gradients(x, None, k)
    grad_x, grad_k = fresh_if(needs[0], x), fresh_if(needs[2], k)
    _pair_call(x, pairs, k, None, grad, grad_x, address(grad_k))
    return grad_x, None, grad_k


def _readout_call(v: Tensor, coreset: Tensor, k: Tensor, attention: str, *rest: object) -> None:
    sizes = v.shape[0], *coreset.shape, v.shape[1]
    _call("coreset_readout", *sizes, attention, v, coreset, address(k), *rest)


def _readout(v: Tensor, coreset: Tensor, k: Tensor, attention: str) -> Tensor:
    out = fresh(v, (v.shape[0], coreset.shape[0]))
    if out.numel():
        _readout_call(v, coreset, k, attention, out, None, None, None, 0)
    return out


def _readout_backward(
    grad: Tensor, needs: Sequence[bool], v: Tensor, coreset: Tensor, k: Tensor, attention: str
) -> Gradients:
    if not grad.numel():
        return zero_gradients(v, coreset, k)
    grad_v, grad_coreset, grad_k = map(fresh_if, needs, (v, coreset, k))
    _readout_call(v, coreset, k, attention, None, grad, grad_v, grad_coreset, address(grad_k))
    return grad_v, grad_coreset, grad_k


def _aggregate_call(
    x: Tensor, weights: Tensor, offsets: Tensor, neighbors: Tensor, *rest: Tensor | None
) -> None:
    csr = map(address, (offsets, neighbors, weights))
    _call("aggregate", offsets.shape[0] - 1, x.shape[1], *csr, x, *rest)


def _aggregate(
    x: Tensor, weights: Tensor, offsets: Tensor, neighbors: Tensor, *_: Tensor
) -> Tensor:
    out = fresh(x, (offsets.shape[0] - 1, x.shape[1]))
    if out.numel():
        _aggregate_call(x, weights, offsets, neighbors, out, None)
    return out


def _aggregate_backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, weights: Tensor, *csr: Tensor
) -> Gradients:
    if not grad.numel():
        return zero_gradients(x, weights)
    offsets, neighbors, *outgoing = csr
    grad_weights = fresh_if(needs[1], weights)
    if grad_weights is not None:
        _aggregate_call(x, grad_weights, offsets, neighbors, None, grad)
    return _aggregate(grad, *outgoing) if needs[0] else None, grad_weights


def _linear_call(x: Tensor, weight: Tensor, relu: bool, *rest: Tensor | None) -> None:
    _call("linear", *x.shape, weight.shape[0], relu, x, weight, *rest)


def _linear(x: Tensor, weight: Tensor, relu: bool) -> Tensor:
    out = fresh(x, (x.shape[0], weight.shape[0]))
    if out.numel():
        _linear_call(x, weight, relu, out, None, None, None)
    return out


def _linear_backward(
    grad: Tensor, needs: Sequence[bool], x: Tensor, weight: Tensor, relu: bool
) -> Gradients:
    if not grad.numel():
        return zero_gradients(x, weight)
    grads = list(map(fresh_if, needs, (x, weight)))
    _linear_call(x, weight, relu, None, grad, *grads)
    return grads


def _method(name: str, x: Tensor, y: Tensor, z: Tensor, k: Tensor, *options: bool) -> Tensor:
    out = fresh(x, x.shape[:1] if name in reference.GIVE_NUMBERS else x.shape)
    if out.numel():
        _call("method", name, *x.shape, x, y, z, address(k), *options, out, *[None] * 4, 0)
    return out


def _method_backward(
    name: str,
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    y: Tensor,
    z: Tensor,
    k: Tensor,
    *options: bool,
) -> Gradients:
    if not grad.numel():
        return zero_gradients(x, y, z, k)
    *grads, grad_k = map(fresh_if, needs, (x, y, z, k))
    inputs = name, *x.shape, x, y, z, address(k), *options
    _call("method", *inputs, None, grad, *grads, address(grad_k))
    return *grads, grad_k


_DEVICE = torch.device("cpu")

KERNELS = {
    **native.row_kernels(_launch),
    "cdist": native.cdist_kernel(_launch),
    "pair_sqdist": Kernel(_pair_sqdist, _pair_sqdist_backward),
    "coreset_readout": Kernel(_readout, _readout_backward),
    "aggregate": Kernel(_aggregate, _aggregate_backward),
    "linear": Kernel(_linear, _linear_backward),
    **{
        name: Kernel(functools.partial(_method, name), functools.partial(_method_backward, name))
        for name in METHODS
    },
}
