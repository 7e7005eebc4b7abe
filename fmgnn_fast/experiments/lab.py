"""Runs on one graph and task. Each is made once, and read from the journal after that."""

import copy
import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from fmgnn_fast.data import datasets, features
from fmgnn_fast.experiments.centroids import centroid_and_scale
from fmgnn_fast.experiments.journal import Journal
from fmgnn_fast.training import hybrid, models
from fmgnn_fast.training.loop import Run, fit
from fmgnn_fast.training.settings import TUNED, Settings, read_entries

EQUAL = "fmgnn-equal"  # FMGNN with its own layers' options, but its rivals' start and loss
CONTROL = "gcn-extras"  # GCN with the losses, features and decoder of FMGNN's start
_ARCHITECTURES = {EQUAL: "fmgnn", models.PLAIN: "fmgnn", CONTROL: "gcn"}


class NotRun(Exception):
    """A result that the journal lacks, when nothing may be computed."""


class Record(NamedTuple):
    val: float
    test: float
    centroid: list[float]  # of the embeddings
    scale: float  # their mean distance from it


class Job(NamedTuple):
    model: str
    settings: Settings
    seed: int
    split_seed: int
    parts: tuple["Job", ...] = ()  # of Hybrid-GCN

    def described(self) -> dict[str, Any]:
        """Leaves out default settings, so that a new setting does not void the journal."""
        parts = [part.described() for part in self.parts]
        return self._asdict() | {"settings": self.settings.changes_from(Settings()), "parts": parts}


@dataclasses.dataclass
class Lab:
    dataset: str
    task: str
    root: Path
    out: Path
    device: torch.device
    compute: bool = True
    on_run: Callable[[str], None] = lambda description: None

    def __post_init__(self) -> None:
        self._journal = Journal(self.out / "runs.sqlite")
        self._embeddings: dict[Job, Tensor] = {}
        self._scaled: dict[str, Data] = {}

    @cached_property
    def data(self) -> Data:
        return datasets.load(self.dataset, self.root, self.task).to(self.device)

    @property
    def own_settings(self) -> Path:
        """Where a search writes. Once this file exists, it replaces the one that ships."""
        return self.out / "settings" / f"{self.dataset}.toml"

    def entries(self) -> dict[str, dict[str, dict[str, Any]]]:
        shipped = TUNED / self.own_settings.name
        return read_entries(self.own_settings if self.own_settings.exists() else shipped)

    def settings(self, model: str) -> Settings:
        return Settings.from_entries(self.entries()[self.task], model)

    def job(
        self,
        model: str,
        seed: int,
        settings: Settings | None = None,
        split_seed: int | None = None,
        part_seeds: Sequence[int] | None = None,
    ) -> Job:
        split_seed = seed if split_seed is None else split_seed
        if self.task == "node" and self.dataset in datasets.WITH_MASKS:
            split_seed = 0
        names = models.HYBRID_PARTS if model == models.HYBRID else ()
        seeded = zip(names, part_seeds or [seed] * len(names), strict=True)
        parts = tuple(self.job(name, each, split_seed=split_seed) for name, each in seeded)
        architecture = _ARCHITECTURES.get(model, model)
        return Job(architecture, settings or self.settings(model), seed, split_seed, parts)

    def record(self, job: Job) -> Record:
        return Record(**self.remembered(job.described(), lambda: self._measure(job)._asdict()))

    def remembered(self, description: dict[str, Any], compute: Callable[[], Any]) -> Any:
        key = json.dumps({"dataset": self.dataset, "task": self.task} | description, sort_keys=True)
        value = self._journal.get(key)
        if value is None:
            if not self.compute:
                raise NotRun
            value = compute()
            self._journal.put(key, value)
        return value

    def _measure(self, job: Job) -> Record:
        run = self._fit(job)
        embedding = run.inputs[0] if job.parts else hybrid.embedding(run)
        if job.model in models.HYBRID_PARTS:
            self._embeddings[job] = embedding
        centroid, scale = centroid_and_scale(embedding, models.CURVATURES.get(job.model))
        return Record(run.best.val, run.test, centroid.tolist(), scale)

    def _fit(self, job: Job) -> Run:
        data, settings = self.data, job.settings
        if job.parts:
            for part in set(job.parts) - set(self._embeddings):
                self._measure(part)
            data = hybrid.joined(data, (self._embeddings[part] for part in job.parts))
        elif settings.scaling != "none":
            data = self._with_scaling(settings.scaling)
            settings = dataclasses.replace(settings, scaling="none")
        self.on_run(f"{self.dataset} {self.task}, {job.model}, seed {job.seed}")
        return fit(
            data, self.task, settings, job.seed, model_name=job.model, split_seed=job.split_seed
        )

    def _with_scaling(self, scaling: str) -> Data:
        """Made once for all runs, since a PCA can take longer than a run."""
        if scaling not in self._scaled:
            x = features.scaled(self.data.x, scaling)
            self._scaled[scaling] = copy.copy(self.data).update({"x": x})
        return self._scaled[scaling]
