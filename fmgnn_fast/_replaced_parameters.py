"""The manifold of a parameter that torch has replaced by a plain one.

`fully_shard`, `distribute_module`, `to_empty` and `load_state_dict(assign=True)` give a module a
new parameter, without the `manifold` of geoopt's, and keep no trace of the old one. So a module
gets a note of the manifold that the user last assigned to each name. The note is taken when a
parameter is assigned, when a module is copied or unpickled, and at import for older modules.

`distribute_tensor` leaves no trace either. So a DTensor that replaced no parameter of a module may
have been on any manifold, and a Riemannian optimiser refuses it until it is told.
"""

import functools
import gc
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fmgnn_fast._shards import is_sharded
from fmgnn_fast._torch_internals import load_parameters, own_parameters

# A module's manifolds by parameter name, with None for one that cannot be known. The note lies in
# the module, so that copies have it too.
_NOTE = "_manifolds_of_parameters"
_IS_FLAT = "_replaces_a_flat_parameter"  # an attribute of a DTensor
_PACKAGES = ("geoopt.", "hypll.")  # their optimisers know a point by its class alone

_noted: WeakValueDictionary[int, Module] = WeakValueDictionary()
_groups_checked: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()


def restore_manifolds() -> None:
    """Gives each parameter that has replaced a `ManifoldParameter` the manifold of that one."""
    for module in list(_noted.values()):
        own = own_parameters(module)
        for name, manifold in vars(module).get(_NOTE, {}).items():
            parameter: Any = own.get(name)
            if not (manifold is None or parameter is None or hasattr(parameter, "manifold")):
                parameter.manifold = manifold


def restore_for_step(optimizer: Optimizer) -> None:
    """Gives the optimiser's parameters the manifolds that they have lost, or raises.

    `to` and `to_empty` strip a DTensor in place, and under this flag of torch any parameter.
    """
    if torch.__future__.get_swap_module_params_on_conversion():
        restore_manifolds()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if type(parameter) is Parameter or not _is_in_doubt(parameter):
                continue
            restore_manifolds()
            sort_out(group)
            if _is_in_doubt(parameter):
                raise RuntimeError(
                    f"a DTensor of shape {list(parameter.shape)} may have lost a manifold, as it "
                    "was distributed outside a module, or before fmgnn_fast was imported: set "
                    "parameter.manifold to its manifold, or to None if it is flat"
                )


def sort_out(group: dict[str, Any]) -> None:
    """Marks those DTensors of an optimiser's group that cannot have lost a manifold."""
    if not (doubted := list(filter(_is_in_doubt, group["params"]))):
        return
    if "geoopt" in sys.modules and group.get("curvature") is None:
        doubted = [
            parameter
            for module in _every_module()
            for name, parameter in own_parameters(module).items()
            if _is_in_doubt(parameter) and name not in vars(module).get(_NOTE, ())
        ]
    for parameter in doubted:
        setattr(parameter, _IS_FLAT, True)


def was_on_a_manifold(module: Module, name: str) -> bool:
    return vars(module).get(_NOTE, {}).get(name) is not None


def check_not_of_hypll(manifold: Any) -> None:
    if "hypll" in sys.modules and _is_of(manifold, "hypll."):
        raise TypeError(
            "a parameter on a manifold of HypLL can be updated only as HypLL's ManifoldParameter, "
            "by its optimisers or those of fmgnn_fast.hypll.optim, so it cannot be sharded"
        )


def _is_in_doubt(parameter: Tensor | None) -> bool:
    is_known = hasattr(parameter, "manifold") or hasattr(parameter, _IS_FLAT)
    return not is_known and is_sharded(parameter)


def _manifold_of(parameter: Tensor | None) -> Any:
    return getattr(parameter, "manifold", None)


def _is_of(value: object, *packages: str) -> bool:
    return any(base.__module__.startswith(packages) for base in type(value).__mro__)


def _refuse_a_flat_step(optimizer: Optimizer, *_: object) -> None:
    """Stops an optimiser of geoopt or HypLL, which would take a replaced parameter for flat."""
    kind = type(optimizer)
    if kind.__module__.startswith(("torch.", "fmgnn_fast.optim.")):  # every step comes through here
        return
    if not _is_of(optimizer, *_PACKAGES):
        return
    if _groups_checked.get(optimizer) != len(optimizer.param_groups):
        restore_manifolds()
        _groups_checked[optimizer] = len(optimizer.param_groups)
    restore_for_step(optimizer)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            manifold = _manifold_of(parameter)
            if manifold is None or type(manifold).__name__ == "Euclidean":
                continue
            if not _is_of(parameter, *_PACKAGES):
                check_not_of_hypll(manifold)
                raise TypeError(
                    f"{kind.__module__}.{kind.__name__} would update a parameter of shape "
                    f"{list(parameter.shape)} as if it were flat. It lies on "
                    f"{type(manifold).__name__} but is no ManifoldParameter, as after fully_shard, "
                    "distribute_module or to_empty: take the optimiser from fmgnn_fast.optim"
                )


def _note(module: Module, name: str, manifold: Any) -> None:
    vars(module).setdefault(_NOTE, {})[name] = manifold
    _noted[id(module)] = module


def _note_assignment(module: Module, name: str, parameter: Tensor) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    note = vars(module).get(_NOTE, ())
    if (manifold := _manifold_of(parameter)) is not None:
        _note(module, name, manifold)
    elif (name in note or is_sharded(parameter)) and not _replaces(module, name, parameter):
        if _is_in_doubt(parameter):
            _note(module, name, None)
        elif name in note:
            del note[name]


def _replaces(module: Module, name: str, parameter: Tensor) -> bool:
    """Whether it stands for the present parameter of that name, sharded, gathered or loaded."""
    old: Any = own_parameters(module).get(name)
    is_moved = old is not None and (is_sharded(old) or is_sharded(parameter))
    return (is_moved and old.shape == parameter.shape) or _is_loading()


def _is_loading() -> bool:
    """Whether `load_state_dict` is running. It replaces a parameter just as a user would."""
    callers = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is load_parameters.__code__ for frame, _ in callers)


def _note_all(module: Module) -> None:
    if _NOTE in vars(module):
        _noted[id(module)] = module
    for name, parameter in own_parameters(module).items():
        if (manifold := _manifold_of(parameter)) is not None:
            _note(module, name, manifold)


def _watch_copies() -> None:
    """torch has no hook for a module that is copied or unpickled, so its method is wrapped."""
    set_state = Module.__setstate__

    @functools.wraps(set_state)
    def set_state_and_note(self: Module, state: dict[str, Any]) -> None:
        set_state(self, state)
        _note_all(self)

    Module.__setstate__ = set_state_and_note  # type: ignore[method-assign]


def _every_module() -> Iterator[Module]:
    kinds = [Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    objects = gc.get_objects()
    return itertools.compress(objects, map(set(kinds).__contains__, map(type, objects)))


def _note_earlier_modules() -> None:
    for module in _every_module():
        _note_all(module)
        for name, parameter in own_parameters(module).items():
            if _is_in_doubt(parameter) and not was_on_a_manifold(module, name):
                _note(module, name, None)


torch.nn.modules.module.register_module_parameter_registration_hook(_note_assignment)
register_optimizer_step_pre_hook(_refuse_a_flat_step)
_watch_copies()
if "geoopt" in sys.modules:  # or else there is no `ManifoldParameter` yet
    _note_earlier_modules()
