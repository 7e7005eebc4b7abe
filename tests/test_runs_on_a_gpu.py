"""What `make gpu-check` asks of `fit` and `embed`: replayed steps are right, and none waits.

With no GPU, the same checks are rehearsed on the stand-in.
"""

import contextlib
import warnings
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from embed_helpers import side_by_side, tree
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted

import fmgnn_fast
from fmgnn_fast.app.data.generated import generate

pytestmark = pytest.mark.slow


class Run(NamedTuple):
    score: float  # higher is better
    result: torch.Tensor


def fitted(task, nodes, epochs):
    data = generate(nodes, 8 * nodes, features=32, classes=4, words=6)
    folds = {"folds": 0} if task == "node" else {}
    model = fmgnn_fast.fit(data, task, epochs=epochs, patience=epochs, device="cuda", **folds)
    return Run(model.scores["val"], model.embed(data).cpu())


def embedded(preserve, nodes, epochs):
    """The two components of the distances take both ways of drawing pairs."""
    edges = tree(nodes) if preserve == "hierarchy" else side_by_side(tree(nodes), tree(9))
    options = {"space": "H10", "baseline": False, "held_out": False, "device": "cuda"}
    found = fmgnn_fast.embed(edges, preserve, epochs=epochs, **options)
    score = found.scores["map"] if preserve == "hierarchy" else 1 - found.scores["distortion"]
    return Run(score, found.distances(torch.tensor(edges)))


# Each one's function, the waits that five epochs may add, and a score well below the CPU's.
RUNS = {
    "node": (fitted, 1, 0.8),
    "link": (fitted, 1, 0.7),
    "hierarchy": (embedded, 0, 0.95),
    "distances": (embedded, 0, 0.98),
}


def check(name, nodes, epochs, noting_waits):
    """Returns the score of the longer run."""
    function, allowed, _ = RUNS[name]

    def run(epochs):
        graph = torch.cuda.CUDAGraph
        counting = mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay)
        with counting as replay, noting_waits() as waits:
            found = function(name, nodes, epochs)
        return found, replay.call_count, waits

    with mock.patch("fmgnn_fast.app.runs.capture._CAPTURED_CALL", None):
        run(1)  # compiles the kernels, and fills the caches
        _, _, of_short_eager = run(epochs)
        eager, no_replays, of_eager = run(2 * epochs)
    _, _, of_short = run(epochs)
    captured, replays, waits = run(2 * epochs)
    assert (no_replays, replays > epochs) == (0, True), f"{replays} steps were replayed"
    for short, long in (of_short_eager, of_eager), (of_short, waits):
        assert len(long) - len(short) <= allowed * epochs // 5, (short, long)
    assert (captured.result - eager.result).norm() <= 1e-3 * eager.result.norm()
    return captured.score


@contextlib.contextmanager
def waits_that_torch_reports():
    """Lists the line of each. A capture that fails is an error here."""
    waits = []
    with warnings.catch_warnings(record=True) as warned:
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.filterwarnings("error", ".*CUDA graph", RuntimeWarning)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{w.filename}:{w.lineno}" for w in warned if "synchronizing CUDA" in str(w.message)]
    assert waits, "every run reads its score, so torch must have reported a wait"


@contextlib.contextmanager
def waits_of_the_stand_in():
    with counted() as counts:
        yield (waits := [])
    waits += counts.waits.elements()


@pytest.mark.only("triton")
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", RUNS)
def test_on_the_card(cell, name):
    assert check(name, 3000, 30, waits_that_torch_reports) > RUNS[name][2]


@pytest.mark.parametrize("name", RUNS)
@on_stand_in_gpu
def test_on_the_stand_in(name):
    check(name, 60, 5, waits_of_the_stand_in)
