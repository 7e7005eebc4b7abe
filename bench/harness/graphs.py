"""The graphs of the benchmarks: real ones under `--root`, or generated ones of the same size."""

import functools
from typing import NamedTuple

import torch
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_undirected

from fmgnn_fast.app.data import datasets
from fmgnn_fast.app.data.generated import generate
from fmgnn_fast.app.experiments.timing import read_for_timing
from harness.plan import Plan


class Shape(NamedTuple):
    nodes: int
    edges: int  # directed
    features: int = 128
    classes: int = 16
    words: int | None = None  # stored features to a node, if they are sparse


SHAPES = {
    "Cora": Shape(2708, 10_556, 1433, 7, 18),
    "PubMed": Shape(19_717, 88_648, 500, 3, 52),
    "DBLP": Shape(317_080, 2_099_732),
    "WordNet": Shape(82_114, 168_726),
}
GPU_SHAPE = Shape(2_000_000, 40_000_000)
BATCH_NODES, BATCH_CLASSES = 30, 2  # of each small graph


def load(graph: str | Shape, plan: Plan, dtype: torch.dtype) -> tuple[Data, str]:
    """The graph on the plan's device, and the words that describe it."""
    if isinstance(graph, Shape):
        data, label = _generated(graph, plan), "a generated graph"
    elif plan.root is None or plan.tiny:
        data, label = _generated(SHAPES[graph], plan), f"a generated stand-in for {graph}"
    else:
        data, label = _read(graph, plan).clone(), graph
    data = data.to(plan.device)
    data.x = data.x.to(dtype)
    return data, f"{label} ({data.num_nodes:,} nodes, {data.num_edges:,} edges)"


def batches(count: int, features: int, plan: Plan, dtype: torch.dtype) -> list[Batch]:
    """A few batches of `count` small graphs each. A graph has about 4 edges into each node."""
    random = torch.Generator().manual_seed(0)

    def graph(index: int) -> Data:
        edges = torch.randint(BATCH_NODES, (2, 2 * BATCH_NODES), generator=random)
        x = torch.randn(BATCH_NODES, features, generator=random).to(dtype)
        return Data(x, to_undirected(edges), y=index % BATCH_CLASSES)

    return [Batch.from_data_list([*map(graph, range(count))]).to(plan.device) for _ in range(4)]


def _generated(shape: Shape, plan: Plan) -> Data:
    nodes, edges, features, classes, words = shape
    if plan.tiny:
        nodes, edges, features, classes, words = 12, 40, 6, 3, words and 2
    return generate(
        nodes, edges, features=features, classes=classes, words=words, device=plan.device
    )


@functools.cache
def _read(name: str, plan: Plan) -> Data:
    assert plan.root is not None
    if name not in ("DBLP", "WordNet"):
        return datasets.load(name, plan.root)
    files = sorted(path for path in (plan.root / name).glob("*") if path.is_file())
    if len(files) != 1:
        raise datasets.DataError(f"{plan.root / name} must hold one file, the list of edges")
    return read_for_timing(files[0])
