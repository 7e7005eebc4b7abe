"""Torch's own ops on the stand-in: the CPU kernel does the work, and CUDA's habits are counted."""

import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from . import graphs
from .counts import note
from .memory import HOST, across, point_at, scramble, tensors_in

_KEYS = {"CUDA": "CPU", "SparseCUDA": "SparseCPU", "SparseCsrCUDA": "SparseCsrCPU"}
# These look at no values, so their CPU kernels take the device's tensors as they are.
_DENSE_METADATA = {"set_", "is_set_to"}
_SPARSE_METADATA = {
    *("_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced", "_coalesced_"),
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
    *("sparse_resize_", "sparse_resize_and_clear_", "resize_as_sparse_", "resize_"),
    *("empty", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_"),
}
# On CUDA these read a value, or the size of their result, back to the host.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc", "isin"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
    *("_coalesce", "_to_sparse", "_to_sparse_csr", "_to_sparse_csc", "embedding_renorm_"),
    *("segment_reduce", "linalg_eigh", "_linalg_eigh", "_linalg_svd"),
}
_INDEXING = {"index", "_index_put_impl_"}
_ATOMIC = {"index_add", "index_reduce", "scatter_add", "scatter_reduce", "put", "cumsum"}
_FLOAT_ONLY = {"mm", "addmm", "bmm", "mv", "dot"}
_STAGED_BYTES = 64 << 10  # of pageable memory, which the driver takes without a wait

_library = torch.library.Library("aten", "IMPL")


def install():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        for key, host_key in _KEYS.items():
            if namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
                qualified, host_key
            ):
                _library.impl(name, functools.partial(_dispatch, name, host_key), key)
    _library.impl("copy_", _copy, "CUDA")


@functools.cache
def _overload(name):
    packet, _, overload = name.partition(".")
    return packet, getattr(getattr(torch.ops.aten, packet), overload or "default")


def _dispatch(full_name, host_key, /, *args, **kwargs):
    name, op = _overload(full_name)
    if op.is_view or name in (_DENSE_METADATA if host_key == "CPU" else _SPARSE_METADATA):
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, host_key))
        return op.redispatch(keys, *args, **kwargs)
    _check_devices(name, args, kwargs)
    if _waits(name, args, kwargs):
        graphs.wait(name)
    elif not name.startswith(("empty", "resize")):
        note("torch_launches", name)
    if _sums_in_any_order(name.rstrip("_"), args):
        note("unordered_sums", name)
    return _run(name, op, args, kwargs)


def _check_devices(name, args, kwargs):
    operands = (args[0], args[2:]) if name in _INDEXING else (args, kwargs)
    if any(x.is_cpu and x.dim() for x in tensors_in(operands)):
        raise RuntimeError(f"{name}: Expected all tensors to be on the same device")
    if name in _FLOAT_ONLY and not args[0].is_floating_point():
        raise NotImplementedError(f"{name} is not implemented for {args[0].dtype} on CUDA")


def _waits(name, args, kwargs):
    if name in _INDEXING:
        return any(x.is_cpu or x.dtype == torch.bool for x in tensors_in(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING and not kwargs.get("unsafe")


def _sums_in_any_order(name, args):
    if (
        name not in _ATOMIC
        or not args[0].is_floating_point()
        or {"amax", "amin"} & {*map(str, args[4:])}
    ):
        return False
    return name != "index_add" or len(across(args[2]).unique()) < args[2].numel()


def _run(name, op, args, kwargs):
    originals = {}

    def on_host(x):
        if isinstance(x, torch.device):
            return HOST
        if not isinstance(x, Tensor):
            return None if isinstance(x, torch.Generator) else x
        alias = across(x) if x.is_cuda else x.clone()  # a scalar on the host is passed by value
        originals[id(alias)] = x, alias
        return alias

    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    # A number that stands for a tensor reaches Python as a number, which only the packet takes.
    kinds = (argument.type for argument in op._schema.arguments)
    if any(
        isinstance(kind, torch.TensorType) and isinstance(x, int | float)
        for kind, x in zip(kinds, args, strict=False)
    ):
        op = op.overloadpacket
    work = functools.partial(op, *host_args, **host_kwargs)
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Generator)]
        (generator,) = given or torch.cuda.default_generators
        graphs.check_generator(generator)
        work = functools.partial(_drawing_from, generator, work)
    if name.startswith("empty"):
        scramble(made := work())
    else:
        made = graphs.issue(work, (args, kwargs))
    for x, alias in originals.values():
        if x.is_cuda and x.layout == torch.strided and x.shape != alias.shape:
            graphs.allocated(point_at(x, alias))  # the op has resized it

    def on_device(y):
        if id(y) in originals:
            return originals[id(y)][0]
        graphs.allocated(fresh := across(y))
        return fresh

    return tree_map_only(Tensor, on_device, made)


def _drawing_from(generator, work):
    """Through the host's default generator, since not every random op takes one."""
    own = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return work()
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(own)


def _copy(target, source, non_blocking=False):
    if not target.numel():
        return target
    if target.is_cuda and source.is_cuda:
        note("torch_launches", "copy_")
    else:
        host = target if target.is_cpu else source
        is_staged = source.is_cpu and source.nbytes <= _STAGED_BYTES and not graphs.capturing
        if non_blocking and (host.is_pinned() or is_staged):
            note("copies", "copy_")
        else:
            if source.is_cpu:
                note("blocking_copies", "copy_")
            graphs.wait("a copy from the host" if source.is_cpu else "a copy to the host")
    aliases = [across(x) if x.is_cuda else x for x in (target, source)]
    graphs.issue(functools.partial(Tensor.copy_, *aliases), (target, source))
    return target
