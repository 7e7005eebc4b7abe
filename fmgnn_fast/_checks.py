"""Argument checks. Each error names the argument and what was expected."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fmgnn_fast._shards import is_sharded
from fmgnn_fast._torch_internals import (
    forward_mode,
    has_dispatch_mode,
    has_func_transform,
    has_function_mode,
    is_fake,
    is_jit_tracing,
    is_making_fx,
    is_profiling,
)

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float64, torch.float32, *HALVES)
_STRIDED = torch.strided
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
}
# The types of arguments that change nothing about how torch runs an op.
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str}


def is_plain(args: Sequence[object]) -> bool:
    """Whether a call is eager, unseen by any tracer, transform, mode, profiler or subclass."""
    return not (
        is_dynamo_compiling()
        or has_dispatch_mode()
        or has_function_mode()
        or has_func_transform()
        or forward_mode._current_level >= 0
        or is_jit_tracing()
        or is_profiling()
    ) and (_PLAIN_TYPES.issuperset(map(type, args)) or all(map(is_plain_type, map(type, args))))


def is_plain_type(kind: type) -> bool:
    """Whether the type is plain.

    A subclass that overrides nothing in torch, such as geoopt's parameter, is added to the set.
    """
    if (
        issubclass(kind, Tensor)
        and kind.__torch_function__ is torch.nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    ):
        _PLAIN_TYPES.add(kind)
    return kind in _PLAIN_TYPES


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return has_func_transform() or forward_mode._current_level >= 0


def is_traced() -> bool:
    """Whether the ops are being recorded: by the compiler, `torch.jit.trace` or `make_fx`."""
    return torch.compiler.is_compiling() or is_traced_eagerly()


def is_traced_eagerly() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording, which see no Python."""
    return is_jit_tracing() or is_making_fx()


def is_readable(tensor: Tensor) -> bool:
    """Whether the values can be looked at, without a wait or a break in a trace."""
    if is_traced() or not tensor.is_cpu:
        return False
    return not (has_func_transform() or is_fake(tensor) or is_sharded(tensor))


def check_dense(name: str, value: object) -> None:
    """Raises unless the value is a dense tensor whose storage holds all its elements.

    Torch's own ops would read a freed storage, and crash.
    """
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not _STRIDED:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a nested one")
    if is_dynamo_compiling() or not (type(value) in _PLAIN_TYPES or is_plain_type(type(value))):
        return
    try:
        held = value.untyped_storage().nbytes()
    except NotImplementedError:  # it is wrapped by a transform
        return
    if held < value.nbytes and not is_traced():
        needed = int(value.storage_offset()) * value.itemsize + span_of(value)
        if needed > held:
            raise storage_error(name, needed, held)


def check_sparse_storage(name: str, x: Tensor) -> None:
    """`check_dense` for the parts of a COO, CSR or CSC tensor."""
    for part in _SPARSE_PARTS.get(x.layout, ()):
        check_dense(f"{name}.{part}()", getattr(x, part)())


def span_of(x: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    steps = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return (1 + steps) * x.itemsize if x.numel() else 0


def storage_error(name: str, needed: int, held: int) -> RuntimeError:
    return RuntimeError(
        f"{name} needs {needed} bytes of storage, but has {held}: it was resized or freed"
    )


def check_shape(name: str, tensor: Tensor, holds: bool, expected: str, *sizes: object) -> None:
    """Raises an error that names the `expected` shape, unless the condition `holds`.

    `sizes` fill its braces only then, since formatting a size would fix it for the compiler.
    """
    if not holds:
        expected = expected.format(*sizes)
        raise ValueError(f"{name} must have shape {expected}, got {list(tensor.shape)}")


def check_device(name: str, device: torch.device, first_name: str, first: Tensor) -> None:
    if device != first.device:
        raise ValueError(
            f"{name} must be on the device of {first_name}, {first.device}, got {device}"
        )


def check_floats(**tensors: Tensor) -> None:
    """Raises unless all are dense floating tensors of one device and dtype.

    A half dtype may be mixed with float32.
    """
    first_name = None
    for name, tensor in tensors.items():
        check_dense(name, tensor)
        if (dtype := tensor.dtype) not in FLOATS:
            raise TypeError(
                f"{name} must have dtype float64, float32, bfloat16 or float16, got {dtype}"
            )
        if first_name is None:
            first_name, first, first_dtype = name, tensor, dtype
            continue
        if not (tensor.is_cpu and first.is_cpu):
            check_device(name, tensor.device, first_name, first)
        pair = (first_dtype, dtype)
        if dtype != first_dtype and (torch.float32 not in pair or torch.float64 in pair):
            raise TypeError(
                f"{name} must have the dtype of {first_name}, {first_dtype}, got {dtype} "
                "(only float32 and a half dtype may be mixed)"
            )


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_index_pairs(name: str, index: Tensor, count_name: str) -> None:
    check_dense(name, index)
    if index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must have dtype int64 or int32, got {index.dtype}")
    check_shape(name, index, index.dim() == 2 and index.shape[0] == 2, "[2, {}]", count_name)


def check_index_range(name: str, index: Tensor, size: int) -> None:
    if index.numel() == 0:
        return
    for extreme in map(int, index.aminmax()):
        if not 0 <= extreme < size:
            raise IndexError(f"{name} must hold indices in the range [0, {size}), got {extreme}")


def check_offsets(name: str, offsets: Tensor, size: int) -> None:
    if offsets[0] != 0 or offsets[-1] != size or (offsets[1:] < offsets[:-1]).any():
        raise IndexError(f"{name} must ascend from 0 to {size}")


def in_range(name: str, index: Tensor, size: int) -> Tensor:
    """Returns the index after checking its range.

    In a traced program the check is an op, so the caller must use the result.
    """
    if torch.jit.is_tracing():  # it would freeze `size` in checked_index; index_select checks too
        return torch.arange(size, device=index.device).index_select(0, index)
    if is_traced():
        return torch.ops.fmgnn_fast.checked_index(name, index, size)
    check_index_range(name, index, size)
    return index


def _checked_copy(name: str, index: Tensor, size: int) -> Tensor:
    check_index_range(name, index, size)
    return index.clone(memory_format=torch.contiguous_format)


_library = torch.library.Library("fmgnn_fast", "FRAGMENT")
_library.define("checked_index(str name, Tensor index, SymInt size) -> Tensor")
_library.impl("checked_index", _checked_copy, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fmgnn_fast::checked_index",
    lambda name, index, size: index.new_empty(index.shape),
    lib=_library,
)


def check_edge_weight(edge_weight: Tensor, count: int) -> None:
    check_shape("edge_weight", edge_weight, edge_weight.shape == (count,), "[E] = [{}]", count)


def unwrapped(index: Tensor) -> Tensor:
    """The plain tensor inside PyG's `EdgeIndex`, which has no data pointer of its own."""
    return index.as_tensor() if hasattr(index, "as_tensor") else index
