"""A run that goes on from a trained model: its settings, its split, and its first weights."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from fmgnn_fast.app.data import shares, splits
from fmgnn_fast.app.data.dataset import DataError, Dataset
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.files.names import NO_LABEL, SPLITS, category, excerpt
from fmgnn_fast.app.files.spelling import check_spelling
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.runs import result
from fmgnn_fast.app.train import new_nodes, saving
from fmgnn_fast.app.train.history import NEW, TEST, TRAIN, VAL, Examples, History
from fmgnn_fast.app.train.layers import FIXED_BY_AXES
from fmgnn_fast.app.train.model import Model
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.new_nodes import UNKNOWN
from fmgnn_fast.app.train.settings import Settings, recipe
from fmgnn_fast.app.train.targets import Numbers, Several, Target, parts_of
from fmgnn_fast.app.train.tasks import NodeTask, Task, count_classes

# These say how a network is trained. Any other setting would give its weights another meaning.
_MAY_CHANGE = {
    *("lr", "anneal", "weight_decay", "dropout", "input_dropout", "consistency", "class_weights"),
    *("epochs", "patience", "score_every", "break_ties", "by_auc", "folds", "seed"),
    *("batch_size", "neighbors", "max_batches"),
    *("negatives", "mask_links", "links_per_step", "rerank"),
}
_TRAITS = ("task", "features", "directed", "bipartite")
_MOST_FOR_FOLDS = 2000  # new labels

_log = logging.getLogger("fmgnn_fast")


def model_in(start: Model | str | os.PathLike[str], division: Division = ALONE) -> Model:
    """Returns the model itself, or the one in this folder, with a share of its learned vectors."""
    if isinstance(start, Model):
        return start
    if not isinstance(start, str | os.PathLike):
        raise TypeError(f"start must be a Model or its folder, got {type(start).__name__}")
    return Model._opened(result.open_saved(Model, start, division), torch.device("cpu"), division)


class Start:
    """Fits a graph to the model that a run starts from, and hands that model's networks on.

    Attributes:
        graph: has the model's settings, and a split that tests on nothing that the model learned
            from or was chosen on.
        history: what the model and its own starts have met.
    """

    def __init__(
        self, model: Model, graph: Dataset, task: str, overrides: Mapping[str, Any]
    ) -> None:
        self._model, self._old = model, model.trained_on
        self._networks = {network.settings.model: network for network in model.networks}
        self._check(graph, task, overrides)
        if task != "graph" and graph.ids is not None:
            self._check_ids(graph.ids, has_learned_inputs=graph.x is None)
        if graph.x is None and task != "graph":
            self._numbers = new_nodes.old_numbers(graph, *model._nodes)
        given = recipe(overrides)[-1]
        self.history = model._history or History.of_anything_about(self._old_ids)
        changes: dict[str, Any] = {"seed": 0}
        if task == "link":
            graph = self._with_held_links(graph, given.seed)
        else:
            uses = self._uses(graph, np.arange(graph.num_rows)[None])
            graph = replace(graph, learned=uses < TEST)
            changes |= self._for_labels(graph)
            if not overrides.get("folds", changes["folds"]):
                graph = _with_masks(graph, uses, given.seed)
        settings = {name: replace(n.settings, **changes) for name, n in self._networks.items()}
        self.graph = replace(graph, tuned=settings.__getitem__, start=_digest(model), cache={})

    def network_for(self, settings: Settings) -> Network:
        return self._networks[settings.model]

    def keep_scales(self, task: Task, settings: Settings) -> None:
        """Numbers stay on the scale that the old network gives them in, where that still suits."""
        if not isinstance(task, NodeTask):
            return
        parts = parts_of(task.target)
        for (name, part), label in zip(parts.items(), task.data.every_label, strict=True):
            if isinstance(old := self._old_part(task.target, name), Numbers):
                # Folds set their own intervals. Elsewhere the old ones stand in for lack of others.
                old = replace(old, radius=None) if settings.folds else old
                parts = parts | {name: old.for_more(label.values[task.train.rows]) or part}
        task.aim_at(Several(parts) if len(parts) > 1 else parts["label"])

    @torch.no_grad()
    def load_into(self, network: Network, task: Task) -> None:
        """Copies the old weights. A new class keeps its drawn ones, and a new node gets a mean."""
        old = self.network_for(network.settings)
        weights, old_weights = network.state_dict(), old.state_dict()
        if network.features is None:
            # The task's edges lack the held-out links, which must not shape a new node.
            table = old_weights["embedding.weight"]
            table = new_nodes.vectors(table, self._numbers, task.data.topology, old.division)
            old_weights["embedding.weight"] = table
        outputs, wider = torch.empty(0), weights
        if isinstance(task, NodeTask):
            outputs = self._old_outputs(task.target)
            # The axes that count outputs are those that grow in a network with one more.
            with torch.device("meta"):
                sizes = network.features, network.nodes, len(outputs) + 1, network.division
                wider = type(network)(network.settings, network.scaling, *sizes).state_dict()
        for name in FIXED_BY_AXES if network.settings.axis_readout else ():
            del weights[name]
        for name, value in weights.items():
            known, is_known = old_weights[name].cpu(), torch.tensor(True)
            for axis in np.flatnonzero(np.subtract(wider[name].shape, value.shape)).tolist():
                known = known.index_select(axis, outputs.clamp_min(0))
                is_known = is_known & (outputs >= 0).view(-1, *[1] * (value.dim() - axis - 1))
            value.copy_(known.where(is_known, value.cpu()))

    @property
    def _old_ids(self) -> pa.LargeStringArray:
        return id_arrays.numbers(self._old.nodes) if self._old.ids is None else self._old.ids

    def _check(self, graph: Dataset, task: str, overrides: Mapping[str, Any]) -> None:
        model, old = self._model, self._old
        theirs = model.task, old.features, old.directed, old.users is not None
        ours = task, graph.num_features, graph.topology.directed, graph.users is not None
        for name, then, now in zip(_TRAITS, theirs, ours, strict=True):
            if then != now:
                hint = ": give --label, as for that model" * (then == "node" and graph.y is None)
                raise DataError(
                    f"the model to start from has {name}={then}, and this run {now}{hint}"
                )
        old_settings = model.networks[-1].settings
        fixed = {name: overrides[name] for name in overrides.keys() - _MAY_CHANGE}
        for name, value in replace(old_settings, **fixed).changes_from(old_settings).items():
            raise ValueError(
                f"the model to start from has {name}={getattr(old_settings, name)}, which cannot "
                f"become {value}: leave that setting out, or train anew"
            )

    def _check_ids(self, ids: pa.LargeStringArray, has_learned_inputs: bool) -> None:
        """Says which nodes are new or gone. One under a rewritten id would be tested as new."""
        old = self._old_ids
        gone, new = (a.filter(pc.invert(pc.is_in(a, b))) for a, b in ((old, ids), (ids, old)))
        check_spelling(gone, new, "nodes")
        if has_learned_inputs and len(gone) == len(old):
            raise DataError(
                f"the model to start from has a vector for none of these nodes: they have ids such "
                f"as {excerpt(ids[0].as_py())}, and it has {excerpt(old[0].as_py())}"
            )
        lost = ", and so are their learned vectors" * (has_learned_inputs and len(gone) > 0)
        _log.info(f"Since the start, {len(new):,} nodes are new. {len(gone):,} are gone{lost}.")

    def _uses(self, graph: Dataset, examples: Examples) -> np.ndarray:
        """Returns what each of these examples has been used for."""
        ids, old_ids, has_sides = graph.row_ids, self._old_ids, graph.users is not None
        had_names, has_names = self._old.ids is not None, graph.ids is not None
        if graph.fingerprints is not None:
            can_match = True
        elif has_names:
            can_match = had_names or graph.x is None or pc.all(pc.is_in(old_ids, ids)).as_py()
        elif (can_match := not had_names or graph.x is None) and (had_names or has_sides):
            # The history is of names or numbers that the nodes have lost, so their places tell.
            numbers = new_nodes.old_numbers(graph, *self._model._nodes)
            ids = old_ids.take(pa.array(numbers, mask=numbers == UNKNOWN)).fill_null("")
        uses = self.history.uses(ids, examples, has_sides)
        if not can_match:
            uses[:] = TRAIN
            _log.warning(
                "Warning: only one of this graph and the model to start from has ids, so nothing "
                "is known to be new, and nothing is tested"
            )
        # The next run will know the examples by the names that they have now.
        self.history = self.history.joined(History.by_use(graph.row_ids, examples, uses, has_sides))
        if self._model._history is None:
            _log.warning(
                "Warning: the model to start from was saved without a record of its split, so "
                "only what concerns new nodes can be tested"
            )
        return uses

    def _for_labels(self, graph: Dataset) -> dict[str, Any]:
        """Returns the old settings that have to follow the labels."""
        assert graph.y is not None
        assert graph.learned is not None
        old, fresh = self._model.networks[-1].settings, np.sum((graph.y >= 0) & ~graph.learned)
        suits_folds = splits.LEAST_TO_SPLIT <= fresh < _MOST_FOR_FOLDS and fresh >= old.folds
        has_classes = any(label.kind == "classes" for label in graph.every_label)
        return {
            "folds": old.folds if suits_folds and not (graph.masks or graph.published) else 0,
            "by_auc": old.by_auc and graph.has_classes and count_classes(graph) == 2,
            "class_weights": old.class_weights and has_classes,
        }

    def _with_held_links(self, graph: Dataset, seed: int) -> Dataset:
        """Old links stay in their part of the split, and new ones are dealt out 85/5/10."""
        if graph.held_links:
            links = np.hstack([graph.held_links["val"], graph.held_links["test"]])
            wanted = np.repeat([VAL, TEST], [graph.held_links[n].shape[1] for n in SPLITS[1:]])
            is_kept = self._uses(graph, links) >= wanted
            _report_left_out(int(np.sum(~is_kept)), "links")
            parts = np.where(is_kept, wanted, TRAIN)
            held = [links[:, parts == use] for use in (VAL, TEST)]
        else:
            parts = self._uses(graph, every := graph.topology.links())
            new = np.random.default_rng([seed, 0]).permutation(np.flatnonzero(parts == NEW))
            val, test = splits.held_out_counts(len(new))
            parts[new[:val]], parts[new[val : val + test]] = VAL, TEST
            held = [every.at(np.flatnonzero(parts == use)) for use in (VAL, TEST)]
        return replace(graph, held_links=dict(zip(SPLITS[1:], held, strict=True)), published=None)

    def _old_part(self, target: Target, name: str) -> Target | None:
        """The old target of a label: that of its name or, if either label is alone, of its kind."""
        assert self._model.target is not None
        old, new = parts_of(self._model.target), parts_of(target)
        candidates = [old[name]] if name in old else []
        candidates += old.values() if min(len(old), len(new)) == 1 else []
        return next((part for part in candidates if part.kind == new[name].kind), None)

    def _old_outputs(self, target: Target) -> torch.Tensor:
        """Returns the old network's output for each class, tag and number, or UNKNOWN."""
        assert self._model.target is not None
        old_parts, outputs = [*parts_of(self._model.target).values()], []
        for name, part in parts_of(target).items():
            old, exact = self._old_part(target, name), dict[str, int]()
            if old is not None:
                place = next(i for i, each in enumerate(old_parts) if each is old)
                first = sum(each.width for each in old_parts[:place])
                exact = {text: number for number, text in enumerate(old.output_names, first)}
            alike = {category(text): number for text, number in exact.items()}
            outputs += [exact.get(t, alike.get(category(t), UNKNOWN)) for t in part.output_names]
        return torch.tensor(outputs)


def _with_masks(graph: Dataset, uses: np.ndarray, seed: int) -> Dataset:
    """Old labels stay in their part of the split, and new ones are dealt out as usual.

    A given split holds, but for the labels that it would score although the model has met them.
    """
    assert graph.y is not None
    if graph.masks:
        masks, left_out = {}, 0
        for name, mask in graph.masks.items():
            masks[name] = np.ascontiguousarray((mask.T & (uses >= SPLITS.index(name))).T)
            left_out += np.sum((mask ^ masks[name]).T & (graph.y >= 0))
        _report_left_out(left_out, "labels")
        return replace(graph, masks=masks)
    new, parts = replace(graph, y=np.where(uses == NEW, graph.y, NO_LABEL)), uses.copy()
    for part, rows in enumerate(splits.split_nodes(graph if graph.published else new, seed)):
        rows = rows.numpy()[uses[rows.numpy()] == NEW]
        parts[rows] = part
    return replace(graph, masks={name: parts == part for part, name in enumerate(SPLITS)})


def _report_left_out(count: int, examples: str) -> None:
    if count:
        _log.warning(
            f"Warning: {count:,} {examples} are left out of validation or the test, since the "
            "model to start from was trained or chosen on them"
        )


def _digest(model: Model) -> str:
    checksum = hashlib.sha256()
    for network in model.networks:
        for name, tensor in network.state_dict().items():
            parts: Iterable[torch.Tensor] = [tensor]
            if saving.is_by_node(name):
                parts = shares.table_slices(network.division, tensor.cpu(), network.nodes)
            for part in parts:
                checksum.update(part.cpu().contiguous().numpy().tobytes())
    return checksum.hexdigest()
