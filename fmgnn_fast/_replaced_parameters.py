"""The manifold of a parameter that torch has replaced by a plain one.

`fully_shard` and `to_empty` put a new parameter in a module's table, without the `manifold` of
geoopt's. They bypass `register_parameter`, where an assignment by the user goes. So what was last
registered under a name says what the parameter of that name is meant to be.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_registered: weakref.WeakKeyDictionary[Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def restore_manifolds(parameters: list[Tensor]) -> None:
    """Give each of these the manifold that it has lost, if it has."""
    given = {id(parameter) for parameter in parameters}
    for module, manifolds in list(_registered.items()):
        for name, manifold in manifolds.items():
            parameter: Any = module._parameters.get(name)
            if id(parameter) in given and not hasattr(parameter, "manifold"):
                parameter.manifold = manifold


def was_on_a_manifold(module: Module, name: str) -> bool:
    return name in _registered.get(module, ())


def _note(module: Module, name: str, parameter: Tensor) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if (manifold := getattr(parameter, "manifold", None)) is not None:
        _registered.setdefault(module, {})[name] = manifold
    elif _registered and type(module).__hash__ is not None and module in _registered:
        _registered[module].pop(name, None)


torch.nn.modules.module.register_module_parameter_registration_hook(_note)
