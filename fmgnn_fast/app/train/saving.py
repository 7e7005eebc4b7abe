"""Networks as JSON and tensors, and the way from older formats of the folder to the present one."""

import operator
import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeVar

import torch
from torch import Tensor

from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.files.folder import Packed, Writable
from fmgnn_fast.app.files.tensor_file import Tensors
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.train.graph_network import GraphNetwork
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.reranker import Reranker
from fmgnn_fast.app.train.settings import Settings
from fmgnn_fast.limits import as_count, as_size

T = TypeVar("T")

# Learned vectors, their optimiser's moments, and the running mean of the predictions.
_BY_NODE = re.compile(r".*embedding\.weight|optimizer1/0\.exp_avg(_sq)?|consistency/by_node")
# Version 1 lacked many settings. It worked as their defaults do, except for these.
_VERSION_1: dict[str, Any] = {"scaling": "balanced", "negatives": "linked", "break_ties": True}
_VERSION_1_SCALING = ("mean", "factor")  # they were among the network's weights


def upgraded(content: dict[str, Any], tensors: dict[str, Tensor]) -> Packed:
    """Brings a model or a checkpoint of any earlier format into the present one."""
    if content["format_version"] != 1:
        if isinstance(run := content.get("run"), dict):
            for settings in (run, *run.get("parts", ())):
                settings.setdefault("weight_unit", 1.0)  # version 2 lacks it
        if "guesses" in content:  # a checkpoint had the classes of its folds in its JSON
            folds = [torch.tensor([*map(operator.index, fold)]) for fold in content.pop("guesses")]
            content["folds"] = len(folds)
            tensors |= {f"guesses.{number}": fold[:, None] for number, fold in enumerate(folds)}
        return content, tensors
    defaults = asdict(Settings(**_VERSION_1))
    if content["run"] is not None:
        content["run"] = defaults | content["run"] | {"seeds": 1, "parts": []}
    if "progress" in content:  # a resumed run fits the scaling again
        kept = {k: v for k, v in tensors.items() if k.split("/")[1] not in _VERSION_1_SCALING}
        return content | {"best": None, "parts": [], "folds": 0}, kept
    content |= {"settings": defaults | content["settings"], "unit_rows": False, "parts": []}
    renamed = {f"scaling.{k}" if k in _VERSION_1_SCALING else k: v for k, v in tensors.items()}
    return content | {"runs": [content["scores"]], "reports": [{}], "users": None}, renamed


def is_by_node(name: str) -> bool:
    """Whether a tensor of a model or a checkpoint has a row for each node, and so is divided."""
    return bool(_BY_NODE.fullmatch(name))


def in_slices(tensors: dict[str, Tensor], division: Division) -> Tensors:
    """Prepares the divided ones among the tensors for their way into a file."""
    return {name: division.sliced(x) if is_by_node(name) else x for name, x in tensors.items()}


def pack_network(network: Network) -> Writable:
    content = {name: getattr(network, name) for name in ("nodes", "features", "classes")}
    content |= {"settings": asdict(network.settings), "unit_rows": network.scaling.unit_rows}
    content["pooled"] = isinstance(network, GraphNetwork)
    # Networks share a scaling, and safetensors refuses tensors that share memory.
    learned = {name: array.clone() for name, array in network.scaling.learned.items()}
    return content, in_slices(network.state_dict() | nested("scaling", learned), network.division)


def unpack_network(
    content: dict[str, Any], tensors: dict[str, Tensor], division: Division = ALONE
) -> Network:
    """The saved tensors become the weights, so forged sizes fail before anything is allocated."""
    settings, nodes = Settings(**content["settings"]), as_count("nodes", content["nodes"])
    features, classes = (
        None if content[name] is None else as_size(name, content[name], name)
        for name in ("features", "classes")
    )
    division.each(lambda: _check_numbers(tensors))
    learned = {name: array.double() for name, array in inside("scaling", tensors).items()}
    scaling = Scaling(settings.scaling if features else "none", learned, bool(content["unit_rows"]))
    with torch.device("meta"):
        kind = GraphNetwork if content.get("pooled") else Network
        network = kind(settings, scaling, features, nodes, classes, division)
    weights = {name: t.float() for name, t in tensors.items() if not name.startswith("scaling.")}
    network.load_state_dict(weights, assign=True)
    return network


def unpack_reranker(tensors: dict[str, Tensor]) -> Reranker | None:
    if not tensors:
        return None
    _check_numbers(tensors)
    # Copied, since a product's last bit depends on how its factors are aligned in memory.
    weights = {name: tensor.float().clone() for name, tensor in tensors.items()}
    weights.setdefault("avoids_hubs", torch.zeros(()))  # format version 2 has no such entry
    with torch.device("meta"):
        reranker = Reranker()
    reranker.load_state_dict(weights, assign=True)
    return reranker


def _check_numbers(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not (tensor.is_floating_point() and tensor.isfinite().all()):
            raise ValueError(f"{name} does not hold finite floating-point numbers")


def pack_parts(parts: list[Network]) -> Writable:
    """Packs the trained parts of a hybrid."""
    packed = [pack_network(part) for part in parts]
    groups = (nested(f"parts.{number}", own) for number, (_, own) in enumerate(packed))
    tensors = {name: tensor for group in groups for name, tensor in group.items()}
    return {"parts": [content for content, _ in packed]}, tensors


def unpack_parts(
    content: dict[str, Any], tensors: dict[str, Tensor], division: Division = ALONE
) -> list[Network]:
    parts = enumerate(content["parts"])
    return [
        unpack_network(part, inside(f"parts.{number}", tensors), division) for number, part in parts
    ]


def nested(group: str, tensors: Mapping[str, T]) -> dict[str, T]:
    return {f"{group}.{name}": tensor for name, tensor in tensors.items()}


def inside(group: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `nested`."""
    prefix = f"{group}."
    return {name[len(prefix) :]: t for name, t in tensors.items() if name.startswith(prefix)}
