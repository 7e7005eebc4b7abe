"""Runs on one graph and task. Each is made once, and read from the journal after that."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fmgnn_fast.app.data import datasets
from fmgnn_fast.app.data.dataset import DataError, Dataset
from fmgnn_fast.app.experiments import presets
from fmgnn_fast.app.experiments.centroids import centroid_and_scale
from fmgnn_fast.app.experiments.journal import Journal
from fmgnn_fast.app.train import inference
from fmgnn_fast.app.train.fitting import prepare
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.loop import Loop
from fmgnn_fast.app.train.network import Network
from fmgnn_fast.app.train.scoring import Outcome, Scores
from fmgnn_fast.app.train.settings import HYBRID, HYBRID_PARTS, Settings


class NotRun(Exception):
    """A result that the journal lacks, when nothing may be computed."""


class Record(NamedTuple):
    val: float
    test: float
    centroid: list[float]  # of the embeddings
    scale: float  # their mean distance from it


class Job(NamedTuple):
    settings: Settings
    split_seed: int
    parts: tuple["Job", ...] = ()  # of Hybrid-GCN

    def described(self) -> dict[str, Any]:
        """Returns the job's key in the journal.

        Default settings are left out, so that a new setting does not void the journal.
        """
        changes = self.settings.changes_from(Settings())
        model, seed = changes.pop("model", "fmgnn"), changes.pop("seed", 0)
        about = {"model": presets.MODEL_OF.get(model, model), "settings": changes, "seed": seed}
        return about | {"split_seed": self.split_seed, "parts": [*map(Job.described, self.parts)]}


@dataclasses.dataclass
class Runner:
    dataset: str
    task: str
    root: Path
    out: Path
    device: torch.device
    compute: bool = True
    on_run: Callable[[str], None] = lambda description: None

    def __post_init__(self) -> None:
        self._journal = Journal(self.out / "runs.sqlite")
        self._parts: dict[Job, Network] = {}  # trained, for a hybrid to join

    @cached_property
    def data(self) -> Dataset:
        return datasets.for_training(datasets.load(self.dataset, self.root, self.task))

    @property
    def own_settings(self) -> Path:
        """Where a search writes. Once this file exists, it replaces the one that ships."""
        return self.out / "settings" / f"{self.dataset}.toml"

    def entries(self) -> dict[str, presets.Entries]:
        shipped = presets.TUNED / self.own_settings.name
        return presets.read_entries(self.own_settings if self.own_settings.exists() else shipped)

    def settings(self, model: str) -> Settings:
        return presets.from_entries(self.entries()[self.task], model)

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
        names = HYBRID_PARTS if model == HYBRID else ()
        seeded = zip(names, part_seeds or [seed] * len(names), strict=True)
        parts = tuple(self.job(name, each, split_seed=split_seed) for name, each in seeded)
        chosen = dataclasses.replace(settings or self.settings(model), seed=seed)
        return Job(chosen, split_seed, parts)

    def record(self, job: Job) -> Record:
        return Record(**self.remembered(job.described(), lambda: self._measure(job)._asdict()))

    def remembered(self, description: dict[str, Any], compute: Callable[[], Any]) -> Any:
        if self.compute and self._has_other_data:
            raise DataError(
                f"the runs in {self.out} were made on other files than those in {self.root}: "
                "choose another --out"
            )
        return self._entry(description, compute)

    @cached_property
    def _has_other_data(self) -> bool:
        try:
            digest = self.data.digest()
        except DataError:  # finished runs need no data, and any other will say what is wrong
            return False
        return bool(self._entry({"digest of": "the data"}, lambda: digest) != digest)

    def _entry(self, description: dict[str, Any], compute: Callable[[], Any]) -> Any:
        key = json.dumps({"dataset": self.dataset, "task": self.task} | description, sort_keys=True)
        value = self._journal.get(key)
        if value is None:
            if not self.compute:
                raise NotRun
            value = compute()
            self._journal.put(key, value)
        return value

    def train(
        self, settings: Settings, parts: Sequence[Network], split_seed: int
    ) -> tuple[Learner, Scores]:
        """Trains and tests one network as `fit` would, but without a report or baselines."""
        loop = Loop(
            learner := prepare(self.data, self.task, settings, self.device, parts, split_seed)
        )
        for _ in loop.run():
            pass
        return learner, Outcome.of(learner, loop.progress).scores

    def _measure(self, job: Job) -> Record:
        for part in job.parts:
            if part not in self._parts:
                self._measure(part)
        settings, parts = job.settings, [self._parts[part] for part in job.parts]
        self.on_run(f"{self.dataset} {self.task}, {settings.model}, seed {settings.seed}")
        learner, scores = self.train(settings, parts, job.split_seed)
        network, seen = learner.network, learner.task.data
        if settings.model in HYBRID_PARTS:
            self._parts[job] = network
        embedding = seen.x if parts else inference.embeddings(network, seen)
        assert embedding is not None
        centroid, scale = centroid_and_scale(embedding.to(self.device), network.curvature)
        return Record(scores["val"], scores["test"], centroid.tolist(), scale)
