"""The manifold of a parameter that torch has replaced by a plain one.

`fully_shard`, `distribute_module`, `to_empty` and `load_state_dict(assign=True)` give a module a
new parameter, without the `manifold` of geoopt's, and keep no trace of the old one. So a module
gets a note of the manifold that the user last assigned to each name. The note is taken when a
parameter is assigned, when a module is copied or unpickled, and at import for older modules.
"""

import functools
import gc
import inspect
import itertools
import sys
import traceback
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fmgnn_fast._shards import is_sharded
from fmgnn_fast._torch_internals import load_parameters, own_parameters

# A module's manifolds by parameter name. The note lies in the module, so that copies have it too.
_NOTE = "_manifolds_of_parameters"
_PACKAGES = ("geoopt.", "hypll.")  # their optimisers know a point by its class alone

_noted: WeakValueDictionary[int, Module] = WeakValueDictionary()
_sharded_unseen: WeakValueDictionary[int, Module] = WeakValueDictionary()


def restore_manifolds() -> None:
    """Gives each parameter that has replaced a `ManifoldParameter` the manifold of that one."""
    for module in list(_noted.values()) if _noted else ():
        own = own_parameters(module)
        for name, manifold in vars(module).get(_NOTE, {}).items():
            parameter: Any = own.get(name)
            if parameter is not None and not hasattr(parameter, "manifold"):
                parameter.manifold = manifold


def was_on_a_manifold(module: Module, name: str) -> bool:
    return name in vars(module).get(_NOTE, ())


def check_seen(optimizer: Optimizer) -> None:
    """Refuses a Riemannian optimiser whose only points may have been sharded before this import."""
    if not _sharded_unseen or any(g.get("curvature") is not None for g in optimizer.param_groups):
        return
    parameters = _parameters_of(optimizer)
    unseen = {id(p) for module in _sharded_unseen.values() for p in own_parameters(module).values()}
    if unseen.intersection(map(id, parameters)) and not any(map(_manifold_of, parameters)):
        raise RuntimeError(
            "these parameters were sharded before fmgnn_fast was imported, so any manifold that "
            "they had is lost: import fmgnn_fast first, or set parameter.manifold"
        )


def check_not_of_hypll(manifold: Any) -> None:
    if _is_of(manifold, "hypll."):
        raise TypeError(
            "a parameter on a manifold of HypLL can be updated only as HypLL's ManifoldParameter, "
            "by its optimisers or those of fmgnn_fast.hypll.optim, so it cannot be sharded"
        )


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _manifold_of(parameter: Tensor | None) -> Any:
    return getattr(parameter, "manifold", None)


def _is_of(value: object, *packages: str) -> bool:
    return any(base.__module__.startswith(packages) for base in type(value).__mro__)


def _refuse_a_flat_step(optimizer: Optimizer, *_: object) -> None:
    """Stops an optimiser of geoopt or HypLL, which would take a replaced parameter for flat."""
    if not _is_of(optimizer, *_PACKAGES):
        return
    restore_manifolds()
    check_seen(optimizer)
    for parameter in _parameters_of(optimizer):
        manifold = _manifold_of(parameter)
        if manifold is None or type(manifold).__name__ == "Euclidean":
            continue
        if not _is_of(parameter, *_PACKAGES):
            check_not_of_hypll(manifold)
            kind = type(optimizer)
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
    if (manifold := _manifold_of(parameter)) is not None:
        _note(module, name, manifold)
    elif was_on_a_manifold(module, name):
        old: Any = own_parameters(module).get(name)
        is_moved = old is not None and (is_sharded(old) or is_sharded(parameter))
        if not ((is_moved and old.shape == parameter.shape) or _is_loading()):
            del vars(module)[_NOTE][name]


def _is_loading() -> bool:
    """Whether `load_state_dict` is running. It replaces a parameter just as a user would."""
    callers = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is load_parameters.__code__ for frame, _ in callers)


def _note_all(module: Module) -> None:
    held = {name: _manifold_of(one) for name, one in own_parameters(module).items()}
    for name, manifold in [*vars(module).get(_NOTE, {}).items(), *held.items()]:
        if manifold is not None:
            _note(module, name, manifold)


def _watch_copies() -> None:
    """torch has no hook for a module that is copied or unpickled, so its method is wrapped."""
    set_state = Module.__setstate__

    @functools.wraps(set_state)
    def set_state_and_note(self: Module, state: dict[str, Any]) -> None:
        set_state(self, state)
        _note_all(self)

    Module.__setstate__ = set_state_and_note  # type: ignore[method-assign]


def _note_earlier_modules() -> None:
    kinds = [Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    objects = gc.get_objects()
    for module in itertools.compress(objects, map(set(kinds).__contains__, map(type, objects))):
        _note_all(module)
        if any(map(is_sharded, own_parameters(module).values())):
            _sharded_unseen[id(module)] = module


torch.nn.modules.module.register_module_parameter_registration_hook(_note_assignment)
register_optimizer_step_pre_hook(_refuse_a_flat_step)
_watch_copies()
if "geoopt" in sys.modules:  # or else there is no `ManifoldParameter` yet
    _note_earlier_modules()
