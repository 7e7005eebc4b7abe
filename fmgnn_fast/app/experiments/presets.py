"""The settings that ship for each public graph, task and model. docs/training.md has the format."""

import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fmgnn_fast.app.data import datasets
from fmgnn_fast.app.data.dataset import Dataset
from fmgnn_fast.app.train.settings import PLAIN, Settings

TUNED = Path(__file__).parent / "tuned"
SHARED = "all"  # the entry of a task that holds for every model
SEARCH = "search"  # the entry with the budgets, and with the starts that are not the shared one

# Two further rows of the tables, which only differ from a model by their settings.
EQUAL = "fmgnn-equal"  # FMGNN with its own layers' options, but its rivals' start and loss
CONTROL = "gcn-extras"  # GCN with the losses, features and decoder of FMGNN's start
MODEL_OF = {EQUAL: "fmgnn", PLAIN: "fmgnn", CONTROL: "gcn"}
_EQUAL_START: dict[str, Any] = {"hops": 2, "self_weight": 0.2}

Entries = dict[str, dict[str, Any]]  # by model, the settings that differ from the shared ones


def public_graph(name: str, root: Path, task: str) -> Dataset:
    """Loads a public graph for `fit`, with its published split and its tuned settings."""
    graph = datasets.for_training(datasets.load(name, root, task))
    return replace(graph, tuned=partial(tuned, datasets.canonical_name(name), task))


def tuned(dataset: str, task: str, model: str = "fmgnn") -> Settings:
    return from_entries(read_entries(TUNED / f"{dataset}.toml")[task], model)


def from_entries(entries: Entries, name: str) -> Settings:
    """Returns a model's settings: those of its best trial, or else the start of its search."""
    own = (entries.get(SEARCH, {}) | entries).get(name, {})
    model = MODEL_OF[name] if name in (EQUAL, CONTROL) else name
    try:
        if unknown := (entries[SHARED] | own).keys() - vars(Settings()).keys():
            raise ValueError(f"unknown settings for {name}: {', '.join(sorted(unknown))}")
        start = Settings.preset(model, entries[SHARED])
        return replace(start, **(_EQUAL_START if name == EQUAL else {}) | own)
    except TypeError as error:
        raise ValueError(f"bad settings for {name}: {error}") from error


def read_entries(path: Path) -> dict[str, Entries]:
    """Reads a data set's file of settings, and returns its entries by task."""
    try:
        entries = tomllib.loads(path.read_text("utf-8"))
        if not all(SHARED in entries.get(task, ()) for task in ("node", "link")):
            raise ValueError(f"it must have the tables node.{SHARED} and link.{SHARED}")
        return entries
    except ValueError as error:
        raise ValueError(f"cannot read the settings in {path}: {error}") from error
