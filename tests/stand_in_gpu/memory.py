"""The same bytes as a tensor on the device and as one on the host."""

import ctypes

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import library

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")


def tensors_in(values):
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def dense_parts(x):
    if x.layout == torch.strided:
        return [x]
    if x.is_sparse:
        return [x._indices(), x._values()]
    if x.layout == torch.sparse_csr:
        return [x.crow_indices(), x.col_indices(), x.values()]
    return [x.ccol_indices(), x.row_indices(), x.values()]


def across(x):
    """An alias on the other device, outside autograd."""
    if x.layout == torch.strided:
        return point_at(torch.empty(0, dtype=x.dtype, device=HOST), x)
    with torch.no_grad():
        parts = [across(part) for part in dense_parts(x)]
    kind = {"dtype": x.dtype, "layout": x.layout, "device": parts[0].device}
    if not x.is_sparse:
        return torch.ops.aten._sparse_compressed_tensor_unsafe(*parts, x.shape, **kind)
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        x.sparse_dim(), x.dense_dim(), x.shape, *parts, **kind, is_coalesced=x.is_coalesced()
    )


def point_at(alias, x):
    library().alias_across(ctypes.c_void_p(alias._cdata), ctypes.c_void_p(x._cdata))
    return alias


def bytes_of(x):
    """All of the storage of a dense tensor on the device, as the host sees it."""
    return torch.empty(0, dtype=torch.uint8, device=HOST).set_(across(x).untyped_storage())


def scramble(x):
    """What nothing has written is NaN. Integers are 0, since host code may index by them."""
    x.fill_(torch.nan if x.is_floating_point() else 0)


def overwrite(targets, sources):
    for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
        if target is not source:
            for part, new in zip(dense_parts(target), dense_parts(source), strict=True):
                part.copy_(new)
