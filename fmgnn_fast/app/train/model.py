"""A trained model: its answers for a graph, and its folder."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast import _checks
from fmgnn_fast.app.data.dataset import Dataset, as_dataset, with_users, with_weight_unit
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.files.folder import Packed, Slot
from fmgnn_fast.app.runs.devices import choose_device
from fmgnn_fast.app.train import inference, saving
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.new_links import Search
from fmgnn_fast.app.train.report import Report, mean_report
from fmgnn_fast.app.train.reranker import Reranker
from fmgnn_fast.nn._settings import as_count


class Classes(NamedTuple):
    classes: Tensor  # [N]
    confidence: Tensor  # [N]: the probability of that class


class Links(NamedTuple):
    pairs: Tensor  # [2, P]
    scores: Tensor  # [P]


class Model:
    """What `fit` and `load` return. Its answers use every edge, and come back on the CPU.

    A model that was trained with features answers for any graph with such features. One that
    learned embeddings answers for its own nodes, with any edges.
    """

    def __init__(self, networks: list[Network], directed: bool, scores: dict[str, Any]) -> None:
        *self._parts, self._network = networks  # only a hybrid has parts
        self._first = networks[0]  # it says what the model takes
        self._directed = directed
        self.scores = scores  # metric, val, test and the chosen epoch
        self.runs = [scores]  # the scores of every seed
        self._reports: list[Report] = [{}]  # of every seed
        self._reranker: Reranker | None = None
        self._users: int | None = None
        self._ids: pa.LargeStringArray | None = None
        self._labels: list[str] | None = None
        self._columns: dict[str, Any] = {}
        self._run: dict[str, Any] | None = None

    @property
    def task(self) -> str:
        return "link" if self._network.classes is None else "node"

    @property
    def report(self) -> dict[str, Any]:
        """The size of the test, an interval, and the baselines' scores, as means over the seeds."""
        return dict(mean_report(self._reports))

    @property
    def ids(self) -> list[str] | None:
        """The id of each node, if the model was trained from files."""
        return None if self._ids is None else self._ids.to_pylist()

    @property
    def labels(self) -> list[str] | None:
        """The name of each class, if the model was trained from files."""
        return self._labels

    def predict(self, data: Data | Dataset) -> Classes:
        """Each node's likeliest class."""
        self._require("node", "predict classes")
        dataset, first = self._dataset(data), 0
        found = Classes(
            *(torch.empty(dataset.num_nodes, dtype=t) for t in (torch.long, torch.float))
        )
        # Written in place: small results kept between large slices would fragment the heap.
        for logits in inference.class_logits(self._network, dataset):
            rows = slice(first, first := first + len(logits))
            found.confidence[rows], found.classes[rows] = logits.softmax(1).max(1)
        return found

    def probabilities(self, data: Data | Dataset) -> Tensor:
        """`[N, classes]`: the probability of every class."""
        self._require("node", "predict classes")
        slices = inference.class_logits(self._network, self._dataset(data))
        return inference.collect(logits.softmax(1) for logits in slices)

    def embed(self, data: Data | Dataset) -> Tensor:
        """A row for each node: what its class is read from, and what links are distances in."""
        return inference.embeddings(self._network, self._dataset(data))

    @torch.no_grad()
    def score(self, data: Data | Dataset, pairs: Tensor) -> Tensor:
        """From 0 to 1 for each of `pairs [2, P]`: how likely a link is, in either direction."""
        self._require("link", "score pairs")
        dataset = self._dataset(data)
        _checks.check_index_pairs("pairs", pairs, "P")
        pairs = _checks.unwrapped(pairs).cpu()
        _checks.check_index_range("pairs", pairs, dataset.num_nodes)
        logits = inference.link_logits(self._network, dataset, pairs).cpu()
        if self._reranker is not None:
            logits = self._reranker(logits, self._reranker.evidence(dataset).of(pairs.numpy()))
        return logits.sigmoid()

    @torch.no_grad()
    def new_links(self, data: Data | Dataset, count: int, nodes: Tensor | None = None) -> Links:
        """For each of `nodes`, or of all, the `count` likeliest links that the graph lacks.

        In a bipartite graph, the nodes are users and their links lead to items.
        """
        self._require("link", "suggest links")
        dataset = self._dataset(data)
        count = min(as_count("count", count), dataset.num_nodes - (dataset.users or 1))
        sources = _checks.nodes_to_search(nodes, dataset.users or dataset.num_nodes, count).numpy()
        pairs, logits = Search(self._network, dataset, self._reranker).likeliest(sources, count)
        return Links(torch.from_numpy(pairs), logits.sigmoid())

    def plot(self, data: Data | Dataset, path: str | os.PathLike[str]) -> None:
        """Draw the nodes in each geometry, with its attention weight, as PNG, SVG or PDF."""
        from fmgnn_fast.app.train import picture

        picture.draw(self._network, self._dataset(data), self._labels, path)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model folder, or replace it atomically."""
        Slot(folder, "model").write(*pack(self))

    def _dataset(self, data: Data | Dataset) -> Dataset:
        dataset, network = as_dataset(data, self._directed), self._first
        if dataset.num_features != network.features:
            raise ValueError(
                f"the model takes {network.features or 'no'} features, "
                f"and the graph has {dataset.num_features or 'none'}"
            )
        if network.features is None and dataset.num_nodes != network.nodes:
            raise ValueError(
                f"the model has learned embeddings for {network.nodes} nodes, "
                f"and the graph has {dataset.num_nodes}"
            )
        if self._users is not None:
            if dataset.num_nodes != network.nodes:
                raise ValueError("a model of users and items answers only for its own nodes")
            dataset = with_users(dataset, self._users)
        dataset = with_weight_unit(dataset, network.settings.weight_unit)
        return inference.with_embeddings(dataset, self._parts)

    def _require(self, task: str, action: str) -> None:
        if self.task != task:
            raise ValueError(
                f"a model of the task {self.task} cannot {action}: train one for {task}"
            )


def load(folder: str | os.PathLike[str], device: str | torch.device = "auto") -> Model:
    """The model in a folder that `fit`, `Model.save` or `fmgnn-fast train` wrote."""
    slot = Slot(folder, "model")
    if not slot.exists() and Slot(folder, "checkpoint").exists():
        raise ValueError(f"{folder} holds an unfinished run: repeat its command with --resume")
    packed = saving.read(slot)
    with slot.parsing():
        model = unpack(*packed)
    return to_device(model, choose_device(device))


def pack(model: Model) -> Packed:
    content, tensors = saving.pack_network(model._network)
    parts, their_tensors = saving.pack_parts(model._parts)
    if model._ids is not None:
        tensors |= id_arrays.pack(model._ids)
    if model._reranker is not None:
        tensors |= saving.nested("reranker", model._reranker.state_dict())
    content |= {"reports": model._reports, "users": model._users}
    content |= {"directed": model._directed, "labels": model._labels, "columns": model._columns}
    content |= {"scores": model.scores, "runs": model.runs, "run": model._run}
    return content | parts, tensors | their_tensors


def unpack(content: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    """On the CPU. It raises on any content that `pack` cannot have made."""
    others = ("ids.", "parts.", "reranker.")
    own = {name: t for name, t in tensors.items() if not name.startswith(others)}
    networks = [*saving.unpack_parts(content, tensors), saving.unpack_network(content, own)]
    model = Model(networks, bool(content["directed"]), dict(content["scores"]))
    model.runs, model._run = list(map(dict, content["runs"])), content["run"]
    model._labels, model._columns = content["labels"], dict(content["columns"])
    model._reports = list(map(dict, content["reports"]))
    if (labels := model._labels) is not None:
        are_texts = isinstance(labels, list) and all(isinstance(label, str) for label in labels)
        if not are_texts or len(labels) != (model._network.classes or len(labels)):
            raise ValueError("its labels are not a text for each class")
    mean_report(model._reports)  # raises unless they hold numbers
    if content["users"] is not None:
        model._users = as_count("users", content["users"])
    if weights := saving.inside("reranker", tensors):
        saving.check_numbers(weights)
        # Copied, since a product's last bit depends on how its factors are aligned in memory.
        weights = {name: tensor.float().clone() for name, tensor in weights.items()}
        weights.setdefault("avoids_hubs", torch.zeros(()))  # format version 2 has no such entry
        with torch.device("meta"):
            model._reranker = Reranker()
        model._reranker.load_state_dict(weights, assign=True)
    if saving.inside("ids", tensors):
        model._ids = id_arrays.unpack(tensors, model._first.nodes)
    return model


def to_device(model: Model, device: torch.device) -> Model:
    for network in (*model._parts, model._network):
        network.to(device)
    return model
