"""A trained model: its answers for a graph, and its folder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast import limits
from fmgnn_fast.app.data.dataset import Dataset, as_dataset, with_users, with_weight_unit
from fmgnn_fast.app.data.structure import STRUCTURE_COLUMNS, with_structure
from fmgnn_fast.app.data.whole_graphs import Graphs, as_graphs
from fmgnn_fast.app.files import id_arrays, spill
from fmgnn_fast.app.files.folder import Writable
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.runs.result import Result, nodes_to_search
from fmgnn_fast.app.runs.shared_folder import Saved
from fmgnn_fast.app.train import inference, new_nodes, saving, targets
from fmgnn_fast.app.train.graph_network import GraphNetwork
from fmgnn_fast.app.train.history import History
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.new_links import Search
from fmgnn_fast.app.train.report import mean_report
from fmgnn_fast.app.train.reranker import Reranker
from fmgnn_fast.app.train.targets import Columns, Output, Report, Target


class Links(NamedTuple):
    pairs: Tensor  # [2, P]
    scores: Tensor  # [P]


class TrainedOn(NamedTuple):
    """What a model remembers of its graph, so that it can read another in the same way."""

    nodes: int
    features: int | None
    directed: bool
    users: int | None
    ids: pa.LargeStringArray | None
    labels: list[str] | None
    columns: dict[str, Any]  # where all this was in the files

    @classmethod
    def of(cls, data: Dataset) -> TrainedOn:
        sizes, directed = (data.num_nodes, data.num_features), data.topology.directed
        ids = data.ids if data.graph_offsets is None else None  # later graphs need not be these
        return cls(*sizes, directed, data.users, ids, data.labels, data.columns)


class Model(Result):
    """A trained network. `fit` returns it, and so does `load` for its folder.

    A model that was trained with features answers for any graph with such features. One that
    learned a vector for each node answers for its own nodes, with any edges, and for new nodes
    from their neighbours' vectors. New nodes are numbered after the old ones. In a bipartite graph
    that holds on each side, and `data.users` says how many users there now are. The answers use
    every edge of the graph that they are given, and come back on the CPU.

    A model of whole graphs takes any graphs with its features, as `fit` does, or a lone one. Its
    answers have a row for each graph where the methods below speak of nodes.

    Attributes:
        scores: the name of the `metric`, the scores `val` and `test`, and the chosen `epoch`. A
            score is None if nothing was held out for it.
        runs: such a dict for each seed.
        reports: each seed's own `report`.
        networks: the trained torch modules. Only Hybrid-GCN has more than one: its parts, and then
            the network that joins them.
        trained_on: the graph's numbers of `nodes`, `features` and `users`, and whether it is
            `directed`.

    Examples:
        >>> import fmgnn_fast
        >>> from torch_geometric.datasets import KarateClub
        >>> model = fmgnn_fast.fit(KarateClub()[0], "link", epochs=2, hidden=8)
        >>> model.task, model.scores["metric"], model.settings["hidden"]
        ('link', 'auc', 8)
    """

    kind = "network"

    def __init__(
        self,
        networks: list[Network],
        trained_on: TrainedOn,
        scores: dict[str, Any],
        reranker: Reranker | None = None,
    ) -> None:
        self.networks = networks
        *self._parts, self._network = networks
        self.trained_on, self.scores, self._reranker = trained_on, scores, reranker
        self.target: Target | None = None  # what it predicts, unless that is links
        self._history: History | None = None  # earlier releases kept none
        self.runs = [scores]
        self.reports: list[Report] = [{}]

    @property
    def task(self) -> str:
        """`"node"`, `"link"` or `"graph"`."""
        if isinstance(self._network, GraphNetwork):
            return "graph"
        return "link" if self._network.classes is None else "node"

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting that the network was trained with, whether it was given or chosen."""
        return asdict(self._network.settings)

    @property
    def report(self) -> dict[str, Any]:
        """The size of the test, an interval, and the baselines' scores, as means over the seeds."""
        return dict(mean_report(self.reports))

    @property
    def ids(self) -> list[str] | None:
        """The id of each node, if the model was trained from files."""
        return None if self.trained_on.ids is None else self.trained_on.ids.to_pylist()

    @property
    def labels(self) -> list[str] | None:
        """The name of each class or tag of a lone label, if the model was trained from files."""
        return self.target.names if self.target else None

    @property
    def label_kinds(self) -> dict[str, str]:
        """Whether each label is `classes`, `numbers` or `tags`. A lone one is named `label`."""
        parts = targets.parts_of(self.target) if self.target else {}
        return {name: part.kind for name, part in parts.items()}

    def predict(self, data: Graphs) -> Any:
        """Predicts each node's label, without holding the probabilities of all classes.

        Args:
            data: a graph as `fit` takes it. It needs no labels.

        Returns:
            For classes, `(classes, confidence)`, each `[N]`. The confidence is the probability of
                that class. For numbers, `(values, low, high)`, each `[N]` in float64 and in the
                label's own units. The interval holds nine labels in ten, and is NaN if too few were
                held out to set it. For tags, `(tags, probabilities)`, each `[N, T]`. For several
                labels, a dict of these by the labels' names.

        Examples:
            >>> import fmgnn_fast
            >>> from torch_geometric.datasets import KarateClub
            >>> data = KarateClub()[0]
            >>> model = fmgnn_fast.fit(data, "node", epochs=2)
            >>> classes, confidence = model.predict(data)
            >>> classes.shape
            torch.Size([34])
        """
        target, dataset = self._target_to("predict labels"), self._dataset(data)
        slices = inference.class_logits(self._network, dataset)
        return inference.gather(map(target.predict, slices), dataset.num_rows)

    def probabilities(self, data: Graphs) -> Any:
        """Gives each node's probability of every class or tag.

        Args:
            data: a graph as `fit` takes it. It needs no labels.

        Returns:
            `[N, classes]`, in which each row adds up to 1, or `[N, tags]`. For several labels, a
                dict of these by the labels' names, without those that are numbers.

        Examples:
            >>> import fmgnn_fast
            >>> from torch_geometric.datasets import KarateClub
            >>> data = KarateClub()[0]
            >>> model = fmgnn_fast.fit(data, "node", epochs=2)
            >>> model.probabilities(data).shape
            torch.Size([34, 4])
        """
        dataset = self._dataset(data)
        return self._probabilities(inference.class_logits(self._network, dataset), dataset.num_rows)

    def embed(self, data: Graphs) -> Tensor:
        """Gives each node's embedding, from which its class or its links are read.

        Args:
            data: a graph as `fit` takes it.

        Returns:
            `[N, coreset_size]` from FMGNN. A rival gives the input of its last layer or, with one
                layer or for links, its output.

        Examples:
            >>> import fmgnn_fast
            >>> from torch_geometric.datasets import KarateClub
            >>> data = KarateClub()[0]
            >>> model = fmgnn_fast.fit(data, "node", epochs=2, coreset_size=16)
            >>> model.embed(data).shape
            torch.Size([34, 16])
        """
        return inference.embeddings(self._network, self._dataset(data))

    @torch.no_grad()
    def score(self, data: Data | Dataset, pairs: Tensor) -> Tensor:
        """Says how likely a link is between each pair of nodes, in either direction.

        Args:
            data: a graph as `fit` takes it, with the links that are known.
            pairs: `[2, P]`, node numbers.

        Returns:
            `[P]`, from 0 to 1.

        Examples:
            >>> import torch, fmgnn_fast
            >>> from torch_geometric.datasets import KarateClub
            >>> data = KarateClub()[0]
            >>> model = fmgnn_fast.fit(data, "link", epochs=2)
            >>> model.score(data, torch.tensor([[0, 0, 5], [9, 33, 20]])).shape
            torch.Size([3])
        """
        self._require("link", "score pairs")
        dataset = self._dataset(data)
        pairs = limits.as_index_pairs("pairs", pairs, dataset.num_nodes)
        logits = inference.link_logits(self._network, dataset, pairs).cpu()
        if self._reranker is not None:
            logits = self._reranker(logits, self._reranker.evidence(dataset).of(pairs.numpy()))
        return logits.sigmoid()

    @torch.no_grad()
    def new_links(
        self,
        data: Data | Dataset,
        count: int,
        nodes: Tensor | None = None,
        *,
        approximate: bool = False,
    ) -> Links:
        """Suggests the likeliest links that the graph lacks.

        Args:
            data: a graph as `fit` takes it, with the links that are known.
            count: how many to suggest for each node. It gets fewer if fewer are possible.
            nodes: `[Q]`, the nodes to suggest links for. By default all. In a bipartite graph they
                are users, and their links lead to items.
            approximate: build and search an `Index`, which misses a few. The time of the exact
                search grows with Q times N.

        Returns:
            `(pairs, scores)`, `[2, P]` and `[P]`, by node and then with the likeliest first.

        Examples:
            >>> import torch, fmgnn_fast
            >>> from torch_geometric.datasets import KarateClub
            >>> data = KarateClub()[0]
            >>> model = fmgnn_fast.fit(data, "link", epochs=2)
            >>> pairs, scores = model.new_links(data, 2, nodes=torch.tensor([0, 33]))
            >>> pairs[0].tolist()
            [0, 0, 33, 33]
        """
        self._require("link", "suggest links")
        dataset = self._dataset(data)
        count = min(limits.as_count("count", count), dataset.num_nodes - (dataset.users or 1))
        sources = nodes_to_search(nodes, dataset.users or dataset.num_nodes, count).numpy()
        search = Search(self._network, dataset, self._reranker)
        pairs, logits = search.likeliest(sources, count, approximate)
        return Links(torch.from_numpy(pairs), logits.sigmoid())

    def plot(self, data: Data | Dataset, path: str | os.PathLike[str]) -> None:
        """Draws the nodes in each of the model's geometries, with its share of the attention.

        Args:
            data: a graph as `fit` takes it. Of a large one, 5,000 nodes are drawn.
            path: a file whose name ends in `.png`, `.svg` or `.pdf`.

        Examples:
            >>> import tempfile, fmgnn_fast
            >>> from torch_geometric.datasets import KarateClub
            >>> data = KarateClub()[0]
            >>> model = fmgnn_fast.fit(data, "node", epochs=2)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     model.plot(data, f"{folder}/nodes.svg")
        """
        if self.task == "graph":
            raise ValueError("a model of whole graphs has no picture of nodes: plot its embeddings")
        from fmgnn_fast.app.train import picture  # loads Matplotlib

        picture.draw(self._network, self._dataset(data), self.target, path)

    def _columns(self, data: Graphs, with_probabilities: bool, has_lists: bool) -> Columns:
        """Returns this process's rows of the columns that the command writes beside the ids."""
        target, dataset, tables = self._target_to("predict labels"), self._dataset(data), None
        slices: Iterable[Tensor] = inference.class_logits(self._network, dataset)
        rows = dataset.division.size(dataset.num_rows)
        if with_probabilities:
            slices = inference.collect(slices).split(spill.rows_per_slice(target.width))
            tables = self._probabilities(slices, rows)
        prediction = inference.gather(map(target.predict, slices), rows)
        return target.columns(prediction, tables, Output(has_lists))

    def _probabilities(self, slices: Iterable[Tensor], rows: int) -> Any:
        target = self._target_to("predict classes")
        if {*self.label_kinds.values()} == {"numbers"}:
            raise ValueError(
                "probabilities need a model trained on classes or tags, not on numbers"
            )
        tables = map(target.probabilities, slices)
        is_several = isinstance(target, targets.Several)
        return inference.gather(tables, rows) if is_several else inference.collect(tables)

    def _target_to(self, action: str) -> Target:
        if self.target is None:
            raise ValueError(f"a model of the task link cannot {action}: train one for node")
        return self.target

    def _dataset(self, data: Graphs) -> Dataset:
        """Checks that the model can answer for this graph, and prepares it as in training."""
        own = self.trained_on
        dataset = (as_graphs if self.task == "graph" else as_dataset)(data, own.directed)
        if dataset.num_features != own.features:
            raise ValueError(
                f"the model takes {own.features or 'no'} features, "
                f"and the graph has {dataset.num_features or 'none'}"
            )
        if self.task == "graph":
            return with_structure(with_weight_unit(dataset, self._network.settings.weight_unit))
        if own.users is not None:
            users = getattr(data, "users", None)
            dataset = with_users(dataset, own.users if users is None else users)
        dataset = with_weight_unit(dataset, self.networks[0].settings.weight_unit)
        if own.features is None:
            numbers = new_nodes.old_numbers(dataset, *self._nodes)
            if not np.array_equal(numbers, np.arange(own.nodes)):
                grown: dict[object, Tensor] = {
                    n: new_nodes.vectors(n.embedding.weight, numbers, dataset.topology, n.division)
                    for n in self.networks
                    if n.features is None
                }
                dataset = replace(dataset, vectors=grown)
        return self._network.with_input_hops(inference.with_embeddings(dataset, self._parts))

    @property
    def _nodes(self) -> tuple[int, int | None, pa.LargeStringArray | None]:
        return self.trained_on.nodes, self.trained_on.users, self.trained_on.ids

    def _require(self, task: str, action: str) -> None:
        if self.task != task:
            raise ValueError(
                f"a model of the task {self.task} cannot {action}: train one for {task}"
            )

    def _pack(self) -> Writable:
        content, of_network = saving.pack_network(self._network)
        parts, their_tensors = saving.pack_parts(self._parts)
        own, tensors = self.trained_on, {**of_network, **their_tensors}
        if own.ids is not None:
            tensors |= id_arrays.pack(own.ids)
        if self._history is not None:
            tensors |= saving.nested("history", self._history.pack())
        if self._reranker is not None:
            tensors |= saving.nested("reranker", self._reranker.state_dict())
        content |= {name: getattr(own, name) for name in ("users", "directed", "labels", "columns")}
        if self.target and self.target.kind != "classes":  # classes follow from the other entries
            content["target"] = [self.target.kind, self.target.pack()]
        content |= {"scores": self.scores, "runs": self.runs, "reports": self.reports}
        return content | parts, tensors

    @classmethod
    def _opened(cls, saved: Saved, device: torch.device, division: Division) -> Self:
        """Reads a saved model, of whose learned vectors each process takes its share."""
        content, tensors = saved.read(
            lambda name: not division.is_alone and saving.is_by_node(name)
        )
        with saved.slot.parsing():
            model = cls._unpack(content, tensors, device, division)
            model.description = content["run"]
        return model

    @classmethod
    def _unpack(
        cls,
        content: dict[str, Any],
        tensors: dict[str, Tensor],
        device: torch.device,
        division: Division = ALONE,
    ) -> Self:
        others = ("ids.", "parts.", "reranker.", "history.")
        own = {name: t for name, t in tensors.items() if not name.startswith(others)}
        networks = saving.unpack_parts(content, tensors, division)
        networks.append(saving.unpack_network(content, own, division))
        first, labels, users = networks[0], content["labels"], content["users"]
        added = STRUCTURE_COLUMNS * isinstance(first, GraphNetwork)
        trained_on = TrainedOn(
            nodes=first.nodes,
            features=(first.features or 0) - added or None,
            directed=bool(content["directed"]),
            users=None if users is None else limits.as_count("users", users),
            ids=id_arrays.unpack(tensors, first.nodes) if saving.inside("ids", tensors) else None,
            labels=labels,
            columns=dict(content["columns"]),
        )
        reranker = saving.unpack_reranker(saving.inside("reranker", tensors))
        model = cls([n.to(device) for n in networks], trained_on, dict(content["scores"]), reranker)
        if width := networks[-1].classes:
            classes = {"width": width, "names": labels, "metric": model.scores["metric"]}
            model.target = targets.unpack(*content.get("target", ("classes", classes)))
            if model.target.width != width:
                raise ValueError("its labels do not fit its network")
        model._history = History.unpack(saving.inside("history", tensors))
        model.runs, model.reports = (list(map(dict, content[key])) for key in ("runs", "reports"))
        mean_report(model.reports)  # raises unless they hold numbers
        return model

    _upgrade = staticmethod(saving.upgraded)
