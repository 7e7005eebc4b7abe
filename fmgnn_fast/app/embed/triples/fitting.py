"""From a knowledge graph to a `TripleEmbedding`, by way of its flat twin and checkpoints."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.growth.start import Start, described
from fmgnn_fast.app.embed.settings import TripleSettings
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.triples import shares
from fmgnn_fast.app.embed.triples.growth import GrownCompletion, Inheritance
from fmgnn_fast.app.embed.triples.model import Frequencies, Scorer, Tables
from fmgnn_fast.app.embed.triples.report import Judge
from fmgnn_fast.app.embed.triples.result import DividedEmbedding, TripleEmbedding
from fmgnn_fast.app.embed.triples.sources import KnowledgeGraph, with_some_held_out
from fmgnn_fast.app.embed.triples.training import Completion
from fmgnn_fast.app.files import heap, id_arrays
from fmgnn_fast.app.files.folder import Writable
from fmgnn_fast.app.runs.run import Run

_GPU_STEPS = 1_000  # at least so many lie between two checkpoints, each of which waits for the GPU


def embed_triples(
    graph: KnowledgeGraph,
    settings: TripleSettings,
    run: Run[TripleEmbedding],
    start: Start[TripleEmbedding] | None,
) -> TripleEmbedding:
    """Returns the whole embedding in every process. A run with a start is never divided."""
    with run:
        if finished := run.begin(described(run, _description(graph, settings), start)):
            return finished
        old = Inheritance(graph, start) if start else None
        graph, scorer, report = learned = _learn(graph, settings, run, old)
        if old:
            return run.finish(old.result(graph, scorer, report | {"start": old.changes(graph)}))
        if run.division.is_alone:
            return run.finish(TripleEmbedding(graph.known(), report["triples"], scorer, report))
        _save(learned, run)
        embedding = learned.whole()
        embedding.description = run.description
        return embedding


def embed_and_report(
    graph: KnowledgeGraph, settings: TripleSettings, run: Run[TripleEmbedding]
) -> dict[str, Any]:
    """As `embed_triples`, but returns only the report, so that no process gathers the tables."""
    with run:
        if finished := run.describe(described(run, _description(graph, settings), None)):
            with finished.slot.parsing():
                return dict(finished.content["scores"])
        learned = _learn(graph, settings, run, None)
        _save(learned, run)
        return learned.scores


def _description(graph: KnowledgeGraph, settings: TripleSettings) -> dict[str, Any]:
    graph.division.check_same("settings", partial(asdict, settings))
    parts = {part: shares.digest(x, graph.division) for part, x in graph.parts.items()}
    data = parts | {"names": id_arrays.digest([graph.ids, graph.relations])}
    return asdict(settings) | {"data": data}


def _learn(
    graph: KnowledgeGraph,
    settings: TripleSettings,
    run: Run[TripleEmbedding],
    old: Inheritance | None,
) -> DividedEmbedding:
    graph = old.without_leaks(graph) if old else graph
    if holds_out := settings.held_out and "valid" not in graph.parts:
        graph = (old.with_some_held_out if old else with_some_held_out)(graph, settings.seed)
    holds_out = holds_out and "valid" in graph.parts
    fit = _Fit(graph, settings, run, holds_out)
    scorer, report = fit.go_on_from(old) if old else fit.from_nothing()
    report["held_out"] = holds_out
    return DividedEmbedding(graph, scorer, report)


def _save(learned: DividedEmbedding, run: Run[TripleEmbedding]) -> None:
    if run.has_folder:
        run.save_result(*learned.pack())


class _Fit:
    """The descents of one run. A checkpoint holds the present one, and what is kept of the first.

    That is the flat twin's scores or, with a start, the tables with the new names in place.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        settings: TripleSettings,
        run: Run[TripleEmbedding],
        holds_out: bool,
    ) -> None:
        self._settings, self._run, self._judge = settings, run, Judge(graph)
        self._triples, self._sizes = graph.parts["triples"], (len(graph.ids), len(graph.relations))
        self._space, self._repeats = Space.parse(settings.space), graph.repeats["triples"]
        self._division, self._count = graph.division, graph.count("triples")
        self._counts = {part: self._judge.counts(part) for part in ("valid", "test")}
        self._flat: dict[str, Any] | None = None
        self._placed: dict[str, Tensor] = {}
        self._unfinished: dict[str, Tensor] = {}
        # The seed alone does not fix this draw: a new version of NumPy or of this code may differ.
        drawn = shares.digest(graph.parts["valid"], self._division) if holds_out else None
        self._held_out = drawn
        run.restore(self._set_state, is_divided=lambda name: name != "step")
        if self._held_out != drawn:
            raise ValueError(
                "cannot resume the run: another version began it, and may have trained on the "
                "triples that this one holds out. Finish it with that version of fmgnn-fast and "
                "NumPy, or leave out --resume to start anew"
            )

    def from_nothing(self) -> tuple[Scorer, dict[str, Any]]:
        settings, space = self._settings, self._space
        how = settings.epochs, self._run.device
        task = Completion(self._triples, *self._sizes, *how, division=self._division)
        needs_twin = settings.baseline and not space.is_flat and any(self._counts.values())
        if needs_twin and self._flat is None:
            twin = self._train(task, Space.split(space.dim, 0), "flat twin")
            self._flat = self._judge.tune_and_score(twin)
            del twin
        scorer = self._train(task, space, "embedding")
        return scorer, self._report(scorer, self._judge.tune_and_score(scorer), task.recipe.epochs)

    def go_on_from(self, old: Inheritance) -> tuple[Scorer, dict[str, Any]]:
        device, is_new = self._run.device, old.is_new(self._triples)
        tables, epochs = Tables(**self._placed) if self._placed else old.tables, 0

        def train(moving: tuple[np.ndarray, np.ndarray] | None, purpose: str) -> tuple[Tables, int]:
            task = GrownCompletion(
                self._triples, tables, old.k, moving, self._settings.epochs, device
            )
            return self._train(task, self._space, purpose).tables, task.recipe.epochs

        if not self._placed and any(map(np.any, is_new)):
            tables, epochs = train(is_new, "new names")
        if old.move_old:
            self._placed = tables._asdict()
            tables, epochs = train(None, "all names")
        tables = Tables(*(x.to(device) for x in tables))
        scorer = Scorer(tables, old.k, self._triples, old.prior_weight)
        return scorer, self._report(scorer, self._judge.score_apart(scorer, is_new), epochs)

    def _report(self, scorer: Scorer, own: dict[str, Any], epochs: int) -> dict[str, Any]:
        commonest = Frequencies(self._triples, *self._sizes, self._run.device, self._division)
        cheap = self._judge.metrics(commonest)
        report = {
            "entities": self._sizes[0],
            "relations": self._sizes[1],
            "triples": self._count,
            "repeats": self._repeats,
            "space": str(self._space),
            "curvature": scorer.k,
            "prior_weight": own["prior_weight"],
            "epochs": epochs,
            "seed": self._settings.seed,
        }
        for part, counted in self._counts.items():
            flat = self._flat and self._flat.get(part)
            report[part] = counted and counted | own[part] | {
                "flat": flat,
                "frequency": cheap[part],
            }
        return report

    def _train(self, task: Completion, space: Space, purpose: str) -> Scorer:
        recipe, device = task.recipe, self._run.device
        steps = recipe.epochs * recipe.steps_per_epoch
        heap.trim_if_grown()
        # A replay cannot follow the changing sizes of a share of the batch.
        descent = Descent(task, space, steps, self._settings.seed, device, self._division.is_alone)
        heap.trim_if_grown()  # the peak comes in the first step, which makes the optimiser's state
        if self._unfinished:
            with self._run.parsing_checkpoint():
                descent.restore(self._unfinished)
            self._unfinished = {}
        self._run.take_steps(
            f"{space}, {purpose}",
            descent.run(),
            partial(self._state, descent),
            total=steps,
            done=descent.step,
            save_every=1 if device.type == "cpu" else _GPU_STEPS,
        )
        points = descent.coordinates
        return Scorer(task.finish(points), points.k, self._triples, 0.0, self._division)

    def _state(self, descent: Descent) -> Writable:
        placed = {f"placed.{name}": x for name, x in self._placed.items()}
        state = descent.state()
        tables = {name: self._division.sliced(x) for name, x in state.items() if name != "step"}
        return {"flat": self._flat, "held_out": self._held_out}, {**state, **tables, **placed}

    def _set_state(self, content: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        names = [name for name in Tables._fields if f"placed.{name}" in tensors]
        self._placed = {name: tensors.pop(f"placed.{name}") for name in names}
        self._flat, self._unfinished = content["flat"], tensors
        self._held_out = content.get("held_out")
