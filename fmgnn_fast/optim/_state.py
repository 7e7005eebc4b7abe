"""A parameter's state: as a step takes it, and as a state dict holds it, in geoopt's layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmgnn_fast import _checks
from fmgnn_fast._shards import placed_like
from fmgnn_fast.optim._factors import Factor, compacted, expanded, factors_of, manifold_of
from fmgnn_fast.optim._update import state_dtype

Group = dict[str, Any]
State = dict[str, Any]

SQUARES = ("exp_avg_sq", "max_exp_avg_sq")
UNSTARTED = "unstarted"  # true while SGD's momentum awaits its first gradient
_MOMENTS = ("exp_avg", "momentum_buffer", *SQUARES)


def is_capturing(parameter: Tensor) -> bool:
    return parameter.is_cuda and torch.cuda.is_current_stream_capturing()


def completed(state: State, names: Sequence[str], parameter: Tensor, group: Group) -> State:
    """The same state, with each of these entries in the form that a step changes in place."""
    dtype = state_dtype(parameter)
    for name in names:
        entry = state.get(name)
        if name != "step":
            if entry is not None and entry.dtype == dtype:
                continue
        elif not parameter.is_cuda:
            state[name] = int(entry or 0)
            continue
        elif isinstance(entry, Tensor) and entry.is_cuda and entry.dtype == torch.float64:
            continue
        if is_capturing(parameter):
            raise RuntimeError(
                "take a step before you capture one, also after load_state_dict: "
                "each replay would otherwise set up the optimiser's state anew"
            )
        with torch.inference_mode(False), torch.no_grad():  # later steps must be able to write
            state.update(_entries(name, entry, parameter, group))
    return state


def _entries(name: str, old: Any, parameter: Tensor, group: Group) -> State:
    device, dtype = parameter.device, state_dtype(parameter)
    if name == "step":
        return {name: torch.full((), float(old or 0), dtype=torch.float64, device=device)}
    if old is not None:
        _checks.check_dense(name, old)
        return {name: old.to(dtype)}
    _checks.check_dense("a parameter", parameter)
    zeros = torch.zeros_like(parameter, dtype=dtype)
    if name == "momentum_buffer":
        return {name: zeros, UNSTARTED: torch.ones((), dtype=torch.bool, device=device)}
    factors = _factors(parameter, group) if name in SQUARES else []
    return {name: compacted(zeros, factors) if factors else zeros}


def saved(state: State, parameter: Tensor, group: Group) -> State:
    found = dict(state)
    if found.pop(UNSTARTED, False):
        del found["momentum_buffer"]
    if "step" in found:
        found["step"] = int(found["step"])
    if factors := _factors(parameter, group):
        found |= {name: expanded(found[name], factors) for name in SQUARES if name in found}
    return found


def loaded(given: State, parameter: Tensor, group: Group) -> State:
    """Returns a checked copy of a parameter's entry in a state dict."""
    # From a flattened checkpoint, torch gives `{}` for an entry that a state dict leaves out.
    state: State = {name: one for name, one in given.items() if not isinstance(one, dict) or one}
    factors = _factors(parameter, group)
    if "step" in state:
        if isinstance(state["step"], Tensor):
            _checks.check_dense("step", state["step"])
        state["step"] = int(state["step"])
    for name in _MOMENTS:
        if (moment := state.pop(name, None)) is None:
            continue
        _checks.check_dense(name, moment)
        shape = list(parameter.shape)
        _checks.check_shape(name, moment, list(moment.shape) == shape, "{}, its parameter's", shape)
        with torch.inference_mode(False), torch.no_grad():
            moment = placed_like(moment, parameter)
            moment = moment.to(parameter.device, state_dtype(parameter), copy=True)
            state[name] = compacted(moment, factors) if factors and name in SQUARES else moment
    return state


def _factors(parameter: Tensor, group: Group) -> list[Factor]:
    return factors_of(parameter, manifold_of(parameter, group.get("curvature")))
