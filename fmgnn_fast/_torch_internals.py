"""The private names of torch that the library uses, each with a substitute made of public ones.

Any release of torch may drop a private name. Its substitute is slower, but gives the same results.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as every_module

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(name: str, substitute: Any = None) -> Any:
    """The object called `module:attribute`, or the substitute if this torch has none."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return substitute


def constant_when_compiled(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does, without loading the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Whether anything watches a call. If torch cannot say, the call goes through the dispatcher.


def _maybe() -> bool:
    return True


has_dispatch_mode = _find("torch._C:_len_torch_dispatch_stack", _maybe)
has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _maybe)
is_profiling = _find("torch._C._autograd:_profiler_enabled", _maybe)
is_jit_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
_get_dispatch_mode = _find("torch._C:_get_dispatch_mode")
_PROXY = _find("torch._C:_TorchDispatchModeKey.PROXY")


def is_making_fx() -> bool:
    """Whether `make_fx` is recording."""
    if _get_dispatch_mode is not None and _PROXY is not None:
        return _get_dispatch_mode(_PROXY) is not None
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # which is slow to load

    return get_proxy_mode() is not None


def own_parameters(module: Module) -> dict[str, Any]:
    """A module's own parameters by name. One that is still being built or unpickled has none."""
    if _CAN_SEE_PARAMETERS:
        return dict(vars(module).get("_parameters", {}).items())  # a script module's is no dict
    return dict(Module.named_parameters(module, recurse=False, remove_duplicate=False))


_CAN_SEE_PARAMETERS = "_parameters" in vars(Module())


def has_hooks(module: Module) -> bool:
    """Whether a hook may watch the module's forward or backward pass."""
    return not _CAN_SEE_HOOKS or bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    )


_CAN_SEE_HOOKS = all(
    hasattr(Module(), f"_{kind}_hooks")
    and _find(f"torch.nn.modules.module:_global_{kind}_hooks") is not None
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
)


# Transforms. A missed one would give zero tangents, so each substitute probes for its effects.


class _RefusedByTransforms(torch.autograd.Function):
    """Detects a running transform. `torch.func` refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


@constant_when_compiled
def _is_a_function_refused() -> bool:
    if torch.jit.is_tracing():  # the trace would record the attempt
        return False
    try:
        _RefusedByTransforms.apply()
    except RuntimeError:
        return True
    return False


@constant_when_compiled
def _is_a_tensor_unpacked() -> bool:
    """Whether forward mode is on.

    Outside forward mode, `unpack_dual` hands back the very tensor that it was given.
    """
    probe = torch.empty(0, device="cpu")
    return forward_ad.unpack_dual(probe).primal is not probe


class _ProbedForwardMode:
    @property
    def _current_level(self) -> int:
        return 0 if _is_a_tensor_unpacked() else -1


has_func_transform = _find("torch._C:_are_functorch_transforms_active", _is_a_function_refused)
# Its `_current_level` is negative outside forward mode. To read that costs less than a call would.
forward_mode: Any = forward_ad
if _find("torch.autograd.forward_ad:_current_level") is None:
    forward_mode = _ProbedForwardMode()


# Kinds of tensors.


def _has_no_storage(x: Tensor) -> bool:
    try:
        x.untyped_storage()
    except RuntimeError:
        return True
    return False


def _any_tensor_requires_grad(*args: object) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


is_legacy_batched = _find("torch._C._functorch:is_legacy_batchedtensor", _has_no_storage)
any_requires_grad = _find("torch._C:_any_requires_grad", _any_tensor_requires_grad)
_FakeTensor = _find("torch._subclasses:FakeTensor")


def is_fake(x: Tensor) -> bool:
    """Whether the tensor may only pretend to have values."""
    if _FakeTensor is None:
        return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return isinstance(x, _FakeTensor)


# Ways to run an op.

_BelowAutograd = _find("torch._C:_AutoDispatchBelowAutograd")


def below_autograd(op: Callable[..., Tensor], *args: Any) -> Tensor:
    """Calls a registered op without entering its autograd kernel."""
    if _BelowAutograd is not None:
        with _BelowAutograd():
            return op(*args)
    with torch.inference_mode():
        out = op(*args)
    return out.clone()  # a backward pass may save the copy, but no tensor made in inference mode


@contextlib.contextmanager
def _autocast_off_on_each_device() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _attention_with_fusion_off(*args: Any, **options: Any) -> tuple[Tensor]:
    """Runs attention with torch's fused kernels switched off.

    Other threads see this switch too, and their attention is slower meanwhile.
    """
    with sdpa_kernel(SDPBackend.MATH):
        return (F.scaled_dot_product_attention(*args, **options),)


def _address_of_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def _precision_setting(backend: str, op: str) -> str:
    return getattr(getattr(torch.backends, backend), op).fp32_precision


fp32_precision = _find("torch._C:_get_fp32_precision_getter", _precision_setting)
no_autocast = _find("torch._C:_DisableAutocast", _autocast_off_on_each_device)
# The result comes first in a tuple.
unfused_attention = _find("torch:_scaled_dot_product_attention_math", _attention_with_fusion_off)
current_raw_stream = _find("torch._C:_cuda_getCurrentRawStream", _address_of_stream)
# A matrix product that is often faster than `torch.mm`, which serves where it is missing.
onednn_linear = _find("torch:ops.mkldnn._linear_pointwise.default")
_convolution = _find("torch:_convolution")


def conv2d_without_tf32(x: Tensor, weight: Tensor, window: tuple[Any, Any, Any]) -> Tensor:
    """`conv2d` for a stride, padding and dilation. It leaves cuDNN's global switch alone."""
    if _convolution is None:
        return F.conv2d(x.double(), weight.double(), None, *window).to(x.dtype)
    cudnn = torch.backends.cudnn
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    switches = cudnn.benchmark, repeatable, cudnn.enabled, False
    return _convolution(x, weight, None, *window, False, (0, 0), 1, *switches)


# Modules and modes.

AnyBatchNorm = _find("torch.nn.modules.batchnorm:_BatchNorm", torch.nn.BatchNorm1d)
# The method that assigns the parameters of a state dict, or else the one that calls it.
load_parameters = _find("torch.nn:Module._load_from_state_dict", Module.load_state_dict)


class _NoDispatchMode:
    """Stands in for `TorchDispatchMode`, which has no public substitute.

    Only the profile needs it, so only the profile fails.
    """

    def __init__(self) -> None:
        raise RuntimeError(f"ops cannot be profiled one by one on torch {torch.__version__}")


TorchDispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", _NoDispatchMode)
