"""From a knowledge graph to a `TripleEmbedding`, by way of its flat twin and checkpoints."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.settings import TripleSettings
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.triples.model import Frequencies, Scorer
from fmgnn_fast.app.embed.triples.report import Judge
from fmgnn_fast.app.embed.triples.result import TripleEmbedding
from fmgnn_fast.app.embed.triples.sources import KnowledgeGraph, with_some_held_out
from fmgnn_fast.app.embed.triples.training import Completion
from fmgnn_fast.app.files import id_arrays
from fmgnn_fast.app.files.folder import Packed
from fmgnn_fast.app.runs.run import Run

_GPU_STEPS = 1_000  # at least so many lie between two checkpoints, each of which waits for the GPU


def embed_triples(
    graph: KnowledgeGraph, settings: TripleSettings, run: Run[TripleEmbedding]
) -> TripleEmbedding:
    with run:
        parts = {part: id_arrays.digest([x]) for part, x in graph.parts.items()}
        data = parts | {"names": id_arrays.digest([graph.ids, graph.relations])}
        if finished := run.begin(asdict(settings) | {"data": data}):
            return finished
        holds_out = settings.held_out and "valid" not in graph.parts
        graph = with_some_held_out(graph, settings.seed) if holds_out else graph
        scorer, report = _Fit(graph, settings, run).train_and_score()
        report["held_out"] = holds_out and "valid" in graph.parts
        triples, trained = np.hstack([*graph.parts.values()]), graph.parts["triples"].shape[1]
        known = id_arrays.Triples(graph.ids, graph.relations, triples, graph.header)
        return run.finish(TripleEmbedding(known, trained, scorer, report))


class _Fit:
    """The twin is trained first, so a later checkpoint needs only its scores."""

    def __init__(
        self, graph: KnowledgeGraph, settings: TripleSettings, run: Run[TripleEmbedding]
    ) -> None:
        self._settings, self._run, self._judge = settings, run, Judge(graph)
        self._triples, self._sizes = graph.parts["triples"], (len(graph.ids), len(graph.relations))
        self._task = Completion(self._triples, *self._sizes, settings.epochs, run.device)
        self._repeats = graph.repeats["triples"]
        self._flat: dict[str, Any] | None = None
        self._unfinished: dict[str, Tensor] = {}
        run.restore(self._set_state)

    def train_and_score(self) -> tuple[Scorer, dict[str, Any]]:
        judge, space = self._judge, Space.parse(self._settings.space)
        counts = {part: judge.counts(part) for part in ("valid", "test")}
        needs_twin = self._settings.baseline and not space.is_flat and any(counts.values())
        if needs_twin and self._flat is None:
            self._flat = judge.tune_and_score(self._train(Space.split(space.dim, 0), "flat twin"))
        scorer = self._train(space, "embedding")
        own = judge.tune_and_score(scorer)
        cheap = judge.metrics(Frequencies(self._triples, *self._sizes, self._run.device))
        report = {
            "entities": self._sizes[0],
            "relations": self._sizes[1],
            "triples": self._triples.shape[1],
            "repeats": self._repeats,
            "space": str(space),
            "curvature": scorer.k,
            "prior_weight": own["prior_weight"],
            "epochs": self._task.recipe.epochs,
            "seed": self._settings.seed,
        }
        for part, counted in counts.items():
            flat = self._flat and self._flat.get(part)
            report[part] = counted and counted | own[part] | {
                "flat": flat,
                "frequency": cheap[part],
            }
        return scorer, report

    def _train(self, space: Space, purpose: str) -> Scorer:
        recipe, device = self._task.recipe, self._run.device
        steps = recipe.epochs * recipe.steps_per_epoch
        descent = Descent(self._task, space, steps, self._settings.seed, device)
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
        return Scorer(self._task.finish(points), points.k, self._triples, 0.0)

    def _state(self, descent: Descent) -> Packed:
        return {"flat": self._flat}, descent.state()

    def _set_state(self, content: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._flat, self._unfinished = content["flat"], tensors
