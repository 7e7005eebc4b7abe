"""The manifold of a parameter that torch has replaced by a plain one.

`fully_shard`, `to_empty` and `load_state_dict(assign=True)` give a module a new parameter, without
the `manifold` of geoopt's, and keep no trace of the old one. So a hook notes what the user last
assigned to each name, which is what the parameter of that name is meant to be.
"""

import inspect
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from fmgnn_fast._torch_internals import load_parameters

_registered = WeakIdKeyDictionary()  # for each module, the manifolds by parameter name


def restore_manifolds(parameters: list[Tensor]) -> None:
    """Gives each parameter that has replaced a `ManifoldParameter` the manifold of that one."""
    given = {id(parameter) for parameter in parameters}
    for module, manifolds in list(_registered.items()):
        own = dict(Module.named_parameters(module, recurse=False, remove_duplicate=False))
        for name, manifold in manifolds.items():
            parameter: Any = own.get(name)
            if id(parameter) in given and not hasattr(parameter, "manifold"):
                parameter.manifold = manifold


def was_on_a_manifold(module: Module, name: str) -> bool:
    return name in _registered.get(module, ())


def _note(module: Module, name: str, parameter: Tensor) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if (manifold := getattr(parameter, "manifold", None)) is not None:
        _registered.setdefault(module, {})[name] = manifold
    elif was_on_a_manifold(module, name) and not _is_loading():
        del _registered[module][name]


def _is_loading() -> bool:
    """Whether `load_state_dict` is running. It replaces a parameter just as a user would."""
    callers = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is load_parameters.__code__ for frame, _ in callers)


torch.nn.modules.module.register_module_parameter_registration_hook(_note)
