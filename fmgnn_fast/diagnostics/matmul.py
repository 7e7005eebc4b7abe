"""The fastest float32 matrix product that this processor has, for the speed baselines.

PyTorch's own BLAS can run at half the rate of oneDNN or of NumPy's OpenBLAS, as it does on AMD's
processors. A baseline on it would flatter the kernels. Inside `fastest_matmul()`, `torch.mm` and
`torch.addmm` go to whichever of the three is fastest for their shapes. That happens below autograd,
so it serves `F.linear`, `@`, PyG's layers and their backward passes, and costs other ops nothing.
"""

import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from fmgnn_fast._torch_internals import onednn_linear
from fmgnn_fast.ops._matmul import onednn_product

__all__ = ["OWN", "fastest_matmul", "matmul_rates"]

Product = Callable[[Tensor, Tensor], Tensor]

OWN = "PyTorch's BLAS"

_LEAST_WORK = 1 << 18  # multiplications; a smaller product is over before another library starts
_RACE_ROUNDS = 5, 9  # at least and at most
_RACE_SECONDS = 0.1  # after which a race begins no further round
_RATE_SIZE = 1024

_winners: dict[Hashable, str] = {}


def _onednn_transposed(a: Tensor, b: Tensor) -> Tensor:
    """A weight's gradient `gᵀ x`, as that of a 1 × 1 convolution, which need not copy `gᵀ`."""
    g, x = (rows[None, :, None].permute(0, 3, 1, 2) for rows in (a.T, b))
    weight = a.new_empty(len(a), b.shape[1], 1, 1)
    geometry = (1, 1), (0, 0), (1, 1), False, (0, 0), 1
    gradients = torch.ops.aten.convolution_backward.default(
        g, x, weight, None, *geometry, (False, True, False)
    )
    return gradients[1].flatten(1)


@cache
def _blas_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _workers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count)


def _openblas(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies with NumPy's OpenBLAS, whose own threads spin afterwards and slow torch down.

    So it runs on one thread for each slice of the longest axis, and those threads then sleep.
    """
    threads, (rows, inner), columns = torch.get_num_threads(), a.shape, b.shape[1]
    left, right = a.detach().numpy(), b.detach().numpy()
    is_sum = inner > max(rows, columns)
    out = a.new_empty(threads if is_sum else 1, rows, columns)
    results, length = out.numpy(), max(rows, inner, columns)

    def multiply(index: int) -> None:
        part = slice(index * length // threads, (index + 1) * length // threads)
        if is_sum:
            np.matmul(left[:, part], right[part], out=results[index])
        elif rows >= columns:
            np.matmul(left[part], right, out=results[0, part])
        else:
            np.matmul(left, right[:, part], out=results[0, :, part])

    with _blas_pools().limit(limits=1):
        others = [_workers(threads).submit(multiply, index) for index in range(1, threads)]
        multiply(0)
        for other in others:
            other.result()
    return out.sum(0) if is_sum else out.squeeze_(0)


def _other_products(a: Tensor, b: Tensor) -> dict[str, Product]:
    """The ways to `a @ b` that do not use PyTorch's BLAS, by name."""
    products: dict[str, Product] = {}
    if torch.backends.mkldnn.is_available():
        if onednn_linear is not None:
            products["oneDNN"] = onednn_product
        if a.T.is_contiguous() and b.is_contiguous():
            products["oneDNN's convolution"] = _onednn_transposed
    return products | {"OpenBLAS": _openblas}


def _race(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Times the calls in turn, and returns each one's second least time.

    So neither a stall nor one lucky run decides.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    start = time.perf_counter()
    for done in range(1, _RACE_ROUNDS[1] + 1):
        for name, call in calls.items():
            before = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - before)
        if done >= _RACE_ROUNDS[0] and time.perf_counter() - start > _RACE_SECONDS:
            break
    return {name: sorted(seconds)[1] for name, seconds in times.items()}


def _by_product(
    product: Product, *operands: Tensor, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """Computes `mm(a, b)` or `addmm(bias, a, b)` with `product` in place of torch's own."""
    *bias, a, b = operands
    result = product(a, b)
    if bias:
        return torch.add(bias[0], result, alpha=alpha, out=result if out is None else out)
    return result if out is None else out.copy_(result)


def _routed(name: str, used: set[str]) -> Callable[..., Tensor]:
    """A kernel for the op of this name. The first call with new shapes races the libraries."""
    own = torch.library.get_kernel(name, "CPU").call_boxed

    def kernel(keys: Any, *operands: Tensor, **options: Any) -> Tensor:
        a, b = operands[-2:]
        if not _can_leave(operands, options):
            return own(keys, *operands, **options)
        shapes = name, a.shape, a.stride(), b.shape, b.stride(), torch.get_num_threads()
        if shapes not in _winners:
            calls = {OWN: partial(own, keys, *operands, **options)}
            for library, product in _other_products(a, b).items():
                calls[library] = partial(_by_product, product, *operands, **options)
            seconds = _race(calls)
            _winners[shapes] = min(seconds, key=seconds.__getitem__)
        used.add(winner := _winners[shapes])
        if winner == OWN:
            return own(keys, *operands, **options)
        return _by_product(_other_products(a, b)[winner], *operands, **options)

    return kernel


def _can_leave(operands: tuple[Tensor, ...], options: Mapping[str, Any]) -> bool:
    """Whether another library may take this product.

    Torch gives half dtypes to oneDNN itself, and a sum into its own bias cannot be repeated.
    """
    (*bias, a, b), out = operands, options.get("out")
    return (
        a.dtype == b.dtype == torch.float32
        and a.dim() == b.dim() == 2
        and a.numel() * b.shape[1] >= _LEAST_WORK
        and "beta" not in options
        and (out is None or out.shape == (len(a), b.shape[1]))
        and not (bias and out is not None and out.data_ptr() == bias[0].data_ptr())
    )


@contextmanager
def fastest_matmul() -> Iterator[set[str]]:
    """Gives each float32 product on the CPU to the fastest library, in the whole process.

    Entering takes a fraction of a millisecond, so time the calls inside one block. Each product
    pays a few microseconds for its way through Python, so time a short call outside it too. The set
    that it yields fills with the names of the libraries that ran.

    >>> x, weight = torch.ones(512, 64), torch.ones(32, 64)
    >>> with fastest_matmul():
    ...     torch.nn.functional.linear(x, weight).unique()
    tensor([64.])
    """
    used: set[str] = set()
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that its kernel is replaced
            # Compiled code calls the forms with `out`.
            for op in ("mm", "addmm", "mm.out", "addmm.out"):
                library.impl(op, _routed(f"aten::{op}", used), "CPU", with_keyset=True)
        yield used
    finally:
        library._destroy()


def matmul_rates() -> dict[str, float]:
    """The floating-point operations a second of each library, on square float32 matrices."""
    a = torch.ones(_RATE_SIZE, _RATE_SIZE)
    b = a.clone().T
    products: dict[str, Product] = {OWN: torch.mm, **_other_products(a, b)}
    calls = {name: partial(product, a, b) for name, product in products.items()}
    # One at a time, since torch's threads still spin when OpenBLAS's first product begins.
    return {name: 2 * _RATE_SIZE**3 / _race({name: call})[name] for name, call in calls.items()}
