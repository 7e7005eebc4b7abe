"""A small graph and small runs, for the tests of training."""

from dataclasses import replace
from itertools import count

import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from fmgnn_fast import fit
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.train.fitting import prepare
from fmgnn_fast.app.train.settings import RIVALS, recipe

CPU = torch.device("cpu")


def communities(features=True, nodes=240):
    """Three classes with most edges inside them, and a quarter of the labels hidden."""
    random = torch.Generator().manual_seed(0)
    sources, blocks = torch.randint(nodes, (2, 4 * nodes), generator=random)
    targets = torch.where(torch.arange(4 * nodes) % 20 > 0, blocks // 3 * 3 + sources % 3, blocks)
    edge_index = to_undirected(torch.stack([sources, targets])[:, sources != targets])
    truth = torch.arange(nodes) % 3
    x = 100 + torch.randn(nodes, 5, generator=random) + torch.eye(5)[truth]
    y = truth.where(torch.arange(nodes) % 4 > 0, -1)
    return Data(x if features else None, edge_index, y=y, num_nodes=nodes)


def small(options):
    landmarks = {} if options.get("model") in RIVALS else {"coreset_size": 8}
    return {"hidden": 8, "epochs": 2, "folds": 0} | landmarks | options


def small_fit(data, task="node", **options):
    return fit(data, task, **{"device": "cpu"} | small(options))


def fit_with(dataset, task, *networks, **options):
    """On exactly these settings, one for each network, as if they were tuned on the graph."""
    tuned = {settings.model: settings for settings in networks}
    dataset = replace(dataset, tuned=lambda name: tuned[name])
    return fit(dataset, task, model=networks[-1].model, device="cpu", **options)


def learner_for(data, task="node", directed=False, device=CPU, users=None, **options):
    dataset = as_dataset(data, directed, with_labels=task == "node")
    dataset.users = users
    return prepare(dataset, task, recipe(small(options))[-1], device)


class Killed(BaseException):
    pass


def kill_at(patch, owner, name, call, error=Killed):
    original, calls = getattr(owner, name), count()

    def dying(*args):
        if next(calls) == call:
            raise error
        return original(*args)

    patch.setattr(owner, name, dying)
