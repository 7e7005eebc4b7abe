"""Tensors that look dense and are not, and a process in which to survive passing them."""

import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only


class Wrapper(torch.Tensor):
    """It has a shape, strides and a storage of the right size, but its values lie in `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        made = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, **layout)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        out = op(*plain_args, **plain_kwargs)
        return args[0] if op._schema.is_mutable else tree_map_only(torch.Tensor, cls, out)


class Subclass(torch.Tensor):
    """It has torch's default `__torch_function__`."""


def _at_an_offset(x):
    """A null pointer is then not 0."""
    return torch.cat([x.new_zeros(16), x.flatten()])[16:].view(x.shape)


def _on_less_storage(x, share):
    x.untyped_storage().resize_(int(share * x.nbytes))
    return x


def _misaligned(x):
    odd = torch.frombuffer(bytearray(x.nbytes + 1), dtype=x.dtype, offset=1)
    return odd.view(x.shape).copy_(x)


def _escaped(transform, x):
    """A transform's wrapper that has outlived it."""
    kept = []
    transform(lambda one: kept.append(one) or one.float().sum())(x)
    return kept[0]


def _dtensor(x):
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(x, _mesh(), [Replicate()])


@functools.cache
def _mesh():
    from torch.distributed.tensor import init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    return init_device_mesh("cpu", (1,))


_fake_mode = functools.cache(FakeTensorMode)

# Each is given a contiguous copy, and raises if it cannot stand for one of that shape or dtype.
KINDS = {
    "DTensor": _dtensor,
    "wrapper": lambda x: Wrapper(_at_an_offset(x)),
    "subclass": lambda x: x.as_subclass(Subclass),
    "fake": lambda x: _fake_mode().from_tensor(_at_an_offset(x)),
    "meta": lambda x: x.to("meta"),
    "COO": lambda x: x.to_sparse(),
    "CSR": lambda x: x.to_sparse_csr(),
    "CSC": lambda x: x.to_sparse_csc(),
    "BSR": lambda x: x.to_sparse_bsr((1, 1)),
    "BSC": lambda x: x.to_sparse_bsc((1, 1)),
    "MKLDNN": lambda x: x.to_mkldnn(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "jagged": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "functional": torch._to_functional_tensor,
    "batched": lambda x: _escaped(torch.vmap, x[None]),
    "func.grad": lambda x: _escaped(torch.func.grad, x),
    "under vmap": lambda x: x[None],
    "under functionalize": lambda x: x,
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    "negated": lambda x: torch._neg_view(-x),
    "misaligned": _misaligned,
    "freed": lambda x: _on_less_storage(x, 0),
    "freed and transposed": lambda x: _on_less_storage(
        x.movedim(0, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 0), 0
    ),
    "shrunk": lambda x: _on_less_storage(x, 0.5 if x.numel() > 1 else 0),
}
_WITHOUT_VALUES = ("fake", "meta")
_WITHOUT_STORAGE = ("freed", "freed and transposed", "shrunk")
# Torch itself refuses these for any op, in the form of an assertion.
_ASSERTED_BY_TORCH = (
    "all Tensors to FakeTensors",
    "maybe_level.has_value()",  # this and the next are of a batched tensor outside its vmap
    "batched == nullptr",
    "mutating a non-functional tensor",
    "NestedTensorImpl doesn't support",
)


def odd(kind, x):
    """`x` as a tensor of this kind, or None if torch has none such."""
    try:
        return KINDS[kind](x.detach().clone(memory_format=torch.contiguous_format))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None


def _values_of(x):
    if isinstance(x, Wrapper):
        return x.inner
    if torch._is_functional_tensor(x):
        torch._sync(x)
        return torch._from_functional_tensor(x)
    x = x.full_tensor() if hasattr(x, "full_tensor") else x
    return x.detach().to_dense().as_subclass(torch.Tensor).clone()


def assert_right_or_refused(call, tensors, read_by_torch=()):
    """Put each kind in place of each of the named tensors, and of all of them at once.

    `call(tensors)` returns tensors. A plain call comes first, so that any cache is warm.
    The tensors named in `read_by_torch` go to torch's own ops first, which crash on freed storage,
    so they keep theirs.
    """
    faults = []

    def copies():
        return {name: x.detach().clone() for name, x in tensors.items()}

    plain = call(copies())
    for kind in KINDS:
        for names in dict.fromkeys([*((name,) for name in tensors), tuple(tensors)]):
            replaced = {name: x for name in names if (x := odd(kind, tensors[name])) is not None}
            if not replaced or (kind in _WITHOUT_STORAGE and set(names) & set(read_by_torch)):
                continue
            _last_call.value = (case := f"{kind} as {', '.join(replaced)}").encode()[:255]
            try:
                found = _called(call, copies(), replaced, kind)
            except Exception as error:
                if not _is_clear(error):
                    faults.append(f"{case}: {error!r:.200}")
                continue
            zeros = {name: torch.zeros_like(tensors[name]) for name in replaced}
            try:
                _assert_like(found, call(copies() | zeros) if kind == "zero" else plain, kind)
            except Exception as error:
                faults.append(f"{case}: {error!r:.200}")
    assert not faults, "\n".join(faults)


def _called(call, tensors, replaced, kind):
    def with_these(some):
        return call(tensors | some)

    if kind == "under vmap":
        return tree_map_only(torch.Tensor, lambda x: x[0], torch.vmap(with_these)(replaced))
    if kind == "under functionalize":
        return torch.func.functionalize(with_these)(replaced)
    return with_these(replaced)


def _is_clear(error):
    if any(words in str(error) for words in _ASSERTED_BY_TORCH):
        return True
    is_usual = isinstance(error, TypeError | ValueError | IndexError | RuntimeError)
    return is_usual and not any(words in str(error) for words in ("INTERNAL", "Internal error"))


def _assert_like(found, expected, kind):
    for ours, right in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if kind in _WITHOUT_VALUES and (ours.is_meta or isinstance(ours, FakeTensor)):
            assert ours.shape == right.shape, ours.shape
        else:
            assert_close(_values_of(ours), right.detach(), rtol=1e-4, atol=1e-5, equal_nan=True)


def apart(test):
    """Runs a test in another process, whose crash fails that test alone and names its last call."""

    @functools.wraps(test)
    def sent(**arguments):
        process, last_call = _process()
        try:
            return process.submit(_run, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            _process.cache_clear()
        pytest.fail(f"the process crashed on {last_call.value.decode()}")

    return sent


_last_call = None


@functools.cache
def _process():
    context = multiprocessing.get_context("spawn")
    last_call = context.RawArray("c", 256)
    return ProcessPoolExecutor(1, context, _start, (last_call,)), last_call


def _start(last_call):
    global _last_call
    _last_call = last_call
    faulthandler.enable()
    warnings.simplefilter("ignore")  # torch calls several of the kinds prototypes


def _run(module, name, arguments):
    torch.manual_seed(0)
    _last_call.value = name.encode()
    try:
        inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(failure.msg) from failure
