"""`embed` as a GPU runs it: batches of fixed shapes, no wait for the host, and replayed steps."""

import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from embed_helpers import ancestry, dag, same_points, side_by_side, tree
from stand_in_gpu import on_stand_in_gpu
from stand_in_gpu.counts import counted

import fmgnn_fast
from fmgnn_fast.app.embed.descent import Descent
from fmgnn_fast.app.embed.draws import DeviceDraws
from fmgnn_fast.app.embed.hierarchy import Hierarchy
from fmgnn_fast.app.embed.metric import Metric
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.runs import capture

CUDA = torch.device("cuda")
SMALL = {"baseline": False, "held_out": False}


def in_pieces():
    """A sampled component with a knot, two others, and an isolated node."""
    edges = side_by_side(tree(60), tree(9), tree(2))
    with mock.patch.multiple("fmgnn_fast.app.embed.lengths", ALL_PAIRS_NODES=9, _MOST_SOURCES=16):
        return Metric(edges, np.where(np.arange(68) == 5, 1e-5, 1), 72, str, 0)


TASKS = {
    "tree": lambda: Hierarchy(tree(300), 300, str, 0),
    "dag": lambda: Hierarchy(dag(400, 700, 0), 400, str, 0),
    "distances": lambda: Metric(tree(60), None, 60, str, 0),
    "pieces": in_pieces,
}


@pytest.mark.parametrize("name", TASKS)
@on_stand_in_gpu
def test_a_warm_step_never_waits_and_its_replay_is_the_eager_step(name):
    ends = []
    for captures in False, True:
        descent = Descent(TASKS[name](), Space.parse("H3,S2"), 1000, 0, CUDA, captures)
        for _ in range(3):
            descent.advance()
        with counted() as counts:
            losses = [descent.advance() for _ in range(2)]
        assert not counts.waits + counts.cache_misses, counts
        assert counts.replays.total() == 2 * captures, counts
        if captures:  # only the rates are set, and the loss is kept
            assert (counts.torch_launches + counts.triton_launches).total() <= 2 * 2, counts
        ends.append([*losses, *descent.coordinates.final()])
    assert all(map(torch.equal, *ends))


@on_stand_in_gpu
def test_a_batch_on_the_device_holds_ancestors_and_then_others():
    task, draws = TASKS["dag"](), DeviceDraws(CUDA)
    above = torch.tensor(ancestry(task._links, 400)[np.ix_(*[task.closure.nodes] * 2)])
    batches, seen = task._batches.on(CUDA), torch.zeros_like(above)
    for step in range(40):
        draws.start(0, step)
        anchors, positives, _, *negatives = (part.cpu() for part in batches.draw(draws))
        assert len(anchors) == -(-int(above.any(1).sum()) // 4), len(anchors)
        assert not above[anchors[:, None], torch.cat(negatives, 1)].any()
        seen[anchors[:, None], positives] = True
    wrong = seen.fill_diagonal_(False) != above
    assert not (wrong & seen).any()
    assert not wrong[above.sum(1) <= 10].any()  # of more ancestors, a step takes a sample


@on_stand_in_gpu
def test_more_epochs_add_no_wait_and_score_as_on_the_cpu():
    def run(epochs, device):
        with counted() as counts:
            found = fmgnn_fast.embed(
                tree(40), "hierarchy", space="H3", epochs=epochs, device=device, **SMALL
            )
        return found.scores, counts.waits.total()

    run(1, "cuda")
    (_, waits), (scores, with_more_epochs) = run(3, "cuda"), run(8, "cuda")
    assert with_more_epochs == waits, (with_more_epochs, waits)
    assert scores["map"] == pytest.approx(run(8, "cpu")[0]["map"], rel=0.1), scores


@on_stand_in_gpu
def test_a_failed_capture_is_named_once_and_changes_no_point():
    options = {"space": "H2", "epochs": 1, "device": "cuda"}
    find = Metric.find_gradients

    def waiting(*arguments):
        loss = find(*arguments)
        loss.item()
        return loss

    expected = fmgnn_fast.embed(tree(9), "distances", **options)
    with (
        mock.patch.object(Metric, "find_gradients", waiting),
        # Other tests of this process warn too.
        mock.patch.object(capture, "_warn_once", capture._warn_once.__wrapped__),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        found = fmgnn_fast.embed(tree(9), "distances", **options)
    assert ["CUDA graph" in str(one.message) for one in warned] == [True], warned
    assert same_points(found, expected)


@pytest.mark.parametrize(("began", "goes_on"), [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.pairwise
@on_stand_in_gpu
def test_a_run_resumes_on_either_device(began, goes_on, tmp_path):
    options = {"edges": tree(40), "preserve": "hierarchy", "space": "H3", "epochs": 7} | SMALL
    advance, steps = Descent.advance, []

    def stopping_once(self):
        steps.append(self.step)
        if len(steps) == 21:
            raise KeyboardInterrupt
        return advance(self)

    with (
        mock.patch.object(Descent, "advance", stopping_once),
        mock.patch("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0),
    ):
        with pytest.raises(KeyboardInterrupt):
            fmgnn_fast.embed(**options, device=began, out=tmp_path)
        resumed = fmgnn_fast.embed(**options, device=goes_on, out=tmp_path, resume=True)
    assert steps[22:] == [*range(20, 28)], steps
    whole = fmgnn_fast.embed(**options, device=began)
    assert same_points(resumed, whole) == (began == goes_on)
    assert resumed.scores["map"] == pytest.approx(whole.scores["map"], abs=0.03)


ON_A_BARE_HOST = """
import sys
sys.modules.update(dict.fromkeys(["duckdb", "optuna", "tomli_w", "geoopt"]))
import torch, fmgnn_fast
from torch_geometric.data import Data

nodes = torch.arange(60)
edges = torch.stack([nodes[1:], nodes[:-1] // 2])
data = Data(torch.randn(60, 3), edges, y=nodes % 2)
for preserve in "hierarchy", "distances":
    fmgnn_fast.embed(edges, preserve, space="H2", epochs=1, out=preserve)
    fmgnn_fast.load(preserve).nearest(1)
for task in "node", "link":
    fmgnn_fast.fit(data, task, epochs=1, hidden=4, coreset_size=4, folds=0, out=task)
    fmgnn_fast.load(task).embed(data)
"""


@pytest.mark.slow
def test_tensors_need_none_of_the_packages_that_a_rented_host_lacks(tmp_path):
    subprocess.run([sys.executable, "-c", ON_A_BARE_HOST], cwd=tmp_path, check=True)
