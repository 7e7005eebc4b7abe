"""`fmgnn_fast.Index`, against the exact search."""

import copy
import errno
import json
import logging
import os
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import count as counter

import pytest
import torch
import torch.nn.functional as F
from embed_helpers import embed, tree
from training_helpers import communities, kill_at, small_fit
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast import _C, Index, lorentz, ops
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.runs import search
from fmgnn_fast.backends import cpu
from fmgnn_fast.index import _archive, _plan, _records

pytest.importorskip("usearch")

SPACES = {
    "ball": (-1.0, "stereographic"),
    "small ball": (-30.0, "stereographic"),
    "sphere": (2.0, "stereographic"),
    "flat": (0.0, "stereographic"),
    "euclidean": (None, "stereographic"),
    "hyperboloid": (-0.5, "lorentz"),
    "product": ([-2.0, 0.0, 1.0], "stereographic"),
    "hyperboloids": ([-1.0, -3.0], "lorentz"),
}


def draw(count, width, k, manifold="stereographic", dtype=torch.float32):
    if isinstance(k, list):
        return torch.stack([draw(count, width, one, manifold, dtype) for one in k], 1)
    v = torch.randn(count, width, dtype=dtype) / (width * abs(k or 1)) ** 0.5
    return lorentz.expmap0(3 * v, k) if manifold == "lorentz" else ops.expmap0(v, k or 0.0)


def all_distances(x, y, k, manifold="stereographic"):
    """In float64, by the reference."""
    if isinstance(k, list):
        parts = zip(x.unbind(1), y.unbind(1), k, strict=True)
        return sum(all_distances(*part, manifold) ** 2 for part in parts).sqrt()
    with fmgnn_fast.use_backend("reference"):
        return (lorentz if manifold == "lorentz" else ops).dist(x[:, None].double(), y.double(), k)


def recall_of(found, expected):
    return (found[:, :, None] == expected[:, None]).any(1).double().mean()


def knn_recall(index, x, y, k):
    return recall_of(index.search(x, 10).indices, ops.knn(x, y, 10, k).indices)


def bush(width, parents=6, children=300):
    """A few nodes with many children each, mostly within 1e-5 of the boundary."""
    directions = F.normalize(torch.randn(parents * (1 + children), width, dtype=torch.float64))
    inner, steps = 0.9999 * directions[:parents], 0.95 * directions[parents:]
    a = inner.repeat(children, 1)
    ab, aa, bb = (a * steps).sum(1, keepdim=True), 0.9999**2, 0.95**2
    leaves = ((1 + 2 * ab + bb) * a + (1 - aa) * steps) / (1 + 2 * ab + aa * bb)
    return leaves[:100], torch.cat([leaves[100:], inner])


@pytest.fixture(params=["graph", "cells"])
def method(request, monkeypatch):
    """Leaves an index only this way to search, unless a graph cannot reach the recall."""
    is_graph = request.param == "graph"
    monkeypatch.setattr(_plan, "_POINTS_FOR_A_PLACE", 0 if is_graph else 10**6)
    monkeypatch.setattr(_plan, "_SMALL_SHARE", 1)
    return request.param


@cache
def small():
    torch.manual_seed(1)
    return Index(points := draw(300, 4, -1.0), -1.0), points


@pytest.mark.parametrize("width", [1, 3, 37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("space", SPACES)
@pytest.mark.pairwise
def test_it_finds_the_nearest_at_their_exact_distances(space, dtype, width, method):
    k, manifold = SPACES[space]
    x, y = draw(540, width, k, manifold, dtype).split([40, 500])
    index, table = Index(y, k, manifold=manifold), all_distances(x, y, k, manifold)
    found = index.search(x, 10)
    assert (found.indices.dtype, found.distances.dtype) == (torch.int64, dtype)
    assert (found.distances.diff() >= 0).all()
    tolerance = 1e-5 if dtype == torch.float32 else 1e-11
    expected = table.gather(1, found.indices)
    torch.testing.assert_close(found.distances.double(), expected, rtol=tolerance, atol=0)
    recall = recall_of(found.indices, table.topk(10, largest=False).indices)
    assert recall >= 0.93
    assert index.measure_recall(x) == pytest.approx(recall)
    assert index.recall >= 0.98
    assert index.method == method


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("space", ["ball", "sphere", "hyperboloid", "product"])
@pytest.mark.parametrize("instruction_set", _C.instruction_sets())
@pytest.mark.pairwise
def test_the_kernels_keep_the_order_of_distances(
    instruction_set, space, dtype, method, monkeypatch
):
    """So few points are searched whole, and only the metric decides."""
    monkeypatch.setattr(cpu, "instruction_set", instruction_set)
    k, manifold = SPACES[space]
    x, y = draw(60, 43, k, manifold, dtype).split([30, 30])
    index = Index(y, k, manifold=manifold)
    index.effort = 30
    expected = all_distances(x, y, k, manifold).topk(7, largest=False).indices
    assert torch.equal(index.search(x, 7).indices, expected)


@pytest.mark.parametrize("method", ["graph"], indirect=True)
@pytest.mark.parametrize("width", [10, 64])
def test_a_graph_reaches_the_children_of_a_hub(width, method):
    x, y = bush(width)
    assert (1 - x.norm(dim=1)).median() < 1e-5
    assert knn_recall(index := Index(y, -1.0), x, y, -1.0) >= 0.95
    assert index.method == method


def test_links_by_the_true_distance_lose_them_and_the_index_notices(monkeypatch):
    """This is why links have a distance of their own."""
    monkeypatch.setattr(_records, "_POWER_TO_LINK", 1)
    monkeypatch.setattr(_plan, "_MOST_GRAPHS", 1)
    monkeypatch.setattr(_plan, "_SMALL_SHARE", 0)
    x, y = bush(10)
    stalled = Index(y, -1.0, recall=0.2)
    stalled.effort = 1000
    assert stalled.method == "graph"
    assert max(stalled.recall, knn_recall(stalled, x, y, -1.0)) < 0.6
    assert knn_recall(index := Index(y, -1.0), x, y, -1.0) >= 0.95
    assert index.method != "graph"


def test_repeated_points_trap_no_search(method):
    x, spots = draw(140, 6, -1.0).split([100, 40])
    y = torch.cat([spots.repeat(80, 1), draw(800, 6, -1.0)])
    index = Index(y, -1.0)
    assert index.method == method
    assert index.measure_recall(x) >= 0.95
    assert index.measure_recall(spots) >= 0.95


def test_many_tight_clusters():
    points = draw(100, 32, -1.0).repeat(81, 1) + 0.002 * torch.randn(8100, 32)
    x, y = points[:100], points[100:]
    assert knn_recall(Index(y, -1.0), x, y, -1.0) >= 0.95


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [(1e-25, torch.float32), (1e20, torch.float32), (1e-50, torch.float64), (1e50, torch.float64)],
)
def test_any_unit_of_length(scale, dtype, method):
    x, y = (scale * torch.randn(330, 3, dtype=dtype)).split([30, 300])
    assert knn_recall(index := Index(y), x, y, None) >= 0.95
    assert index.method == method


def test_float32_far_out_on_one_ray_of_the_hyperboloid():
    """In the ball, float32 would round all of the later points to one."""
    y = lorentz.expmap0(torch.linspace(1, 24, 200)[:, None], -1.0)
    index = Index(y[:120].clamp_max(100), -1.0, manifold="lorentz")
    index.add(y[120:])
    x = 1.01 * y[150:]
    assert torch.equal(index.search(x, 1).indices[:, 0], torch.arange(150, 200))


def test_factors_of_different_widths():
    k, factors = [-1.0, 1.0], [draw(200, 5, -1.0), draw(200, 2, 1.0)]
    padded = torch.stack([factors[0], F.pad(factors[1], (0, 3))], 1)
    index = Index([x[:150] for x in factors], k)
    index.add([x[150:] for x in factors])
    found = index.search([x[:30] for x in factors], 3)
    assert torch.equal(found.indices, index.search(padded[:30], 3).indices)
    expected = ops.product_cdist(padded[:30], padded, k).topk(3, largest=False).values
    torch.testing.assert_close(found.distances, expected)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 3), (600,)])
@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_the_result_has_the_form_of_knn(shape, count, dtype):
    (index, y), x = small(), (0.4 * torch.rand(*shape, 4)).to(dtype)
    found = index.search(x, count)
    expected = ops.knn(x, y.double() if dtype == torch.float64 else y, count, -1.0)
    assert type(found) is type(expected)
    assert found.indices.shape == expected.indices.shape
    torch.testing.assert_close(found.distances, expected.distances)


def test_queries_get_the_gradient_of_their_distances():
    (index, y), x = small(), draw(5, 4, -1.0).requires_grad_()
    searches = index.search, partial(ops.knn, y=y, k=-1.0)
    found, expected = (torch.autograd.grad(f(x, count=3).distances.sum(), x) for f in searches)
    torch.testing.assert_close(found, expected)


def test_rows_out_of_reach_are_still_returned(method, monkeypatch):
    monkeypatch.setattr(_records, "_POWER_TO_LINK", 1)
    x, y = bush(10, parents=1)
    found = Index(y, -1.0, recall=0).search(x[:3], len(y))
    assert torch.equal(found.indices, ops.knn(x[:3], y, len(y), -1.0).indices)


def test_threads_build_and_search(method, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    x, y = draw(1200, 6, -1.0).split([200, 1000])
    index = Index(y, -1.0)
    assert knn_recall(index, x, y, -1.0) >= 0.95
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(partial(index.search, x), counts := [1, 10, 40] * 3))
    assert all(
        torch.equal(f.indices, index.search(x, n).indices)
        for f, n in zip(found, counts, strict=True)
    )


def test_it_keeps_its_own_points_and_leaves_the_random_numbers_alone():
    y = torch.nn.Parameter(draw(100, 3, -1.0))
    x, state = y.detach().clone(), torch.get_rng_state()
    index = Index(y, torch.nn.Parameter(torch.tensor(-1.0)))
    assert torch.equal(state, torch.get_rng_state())
    y.data.zero_()
    assert not index.search(x, 1).distances.any()


def test_it_grows_from_nothing(method):
    x, y = draw(1100, 5, -1.0).split([100, 1000])
    index = Index(y[:0], -1.0)
    for part in y.split([1, 0, 1, 1, 497, 1, 99, 300, 100]):
        index.add(part)
        assert torch.equal(
            index.search(part, 1).indices[:, 0], torch.arange(len(index))[len(index) - len(part) :]
        )
    assert (len(index), index.method) == (1000, method)
    assert knn_recall(index, x, y, -1.0) >= 0.95


def test_parents_may_come_after_their_children():
    x, y = bush(10, parents=40, children=20)
    index = Index(y[:-40], -1.0)
    index.add(y[-40:])
    assert knn_recall(index, x, y, -1.0) >= 0.95


def test_noise_in_many_dimensions_is_searched_exactly():
    x, y = torch.randn(2050, 200).split([50, 2000])
    index = Index(y[:1900], recall=1)
    index.add(y[1900:])
    index = pickle.loads(pickle.dumps(index))
    assert (index.method, index.recall) == ("exact", 1)
    assert torch.equal(index.search(x, 10).indices, ops.knn(x, y, 10).indices)


def test_the_recall_follows_the_effort(method):
    index = Index(torch.randn(1500, 64), recall=0.5)
    narrow, index.effort = index.recall, 200
    assert 0.5 <= narrow < index.recall


def test_an_interrupted_add_adds_nothing(monkeypatch):
    index, y = copy.deepcopy(small())
    with monkeypatch.context() as patch:
        kill_at(patch, _records.Records, "of", 1, KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            index.add(draw(50, 4, -1.0))
    assert len(index) == 300
    assert torch.equal(index.search(y, 1).indices[:, 0], torch.arange(300))


@pytest.mark.parametrize(
    ("points", "error", "message"),
    [
        (torch.tensor([[0.0] * 4, [0, torch.nan, 0, 0]]), ValueError, "row 1 of .* has a NaN"),
        (torch.full((1, 4), torch.inf), ValueError, "row 0 of .* has a NaN or an infinity"),
        (torch.full((2, 4), 0.5), ValueError, "row 0 .* not inside the ball: its norm is 1,"),
        (torch.zeros(2, 4, dtype=torch.long), TypeError, "must have dtype float64"),
        ([[0.0] * 4], TypeError, "must be a tensor"),
        (torch.zeros(2, 5), ValueError, r"must have shape \[..., 4\], as the index's points have"),
        ([torch.zeros(2, 4)] * 2, ValueError, r"must be factors of the widths \[4\]"),
    ],
)
def test_bad_points_are_refused(points, error, message):
    index, _ = small()
    for call in index.add, partial(index.search, count=1):
        with pytest.raises(error, match=message):
            call(points)
    assert len(index) == 300
    if "width" not in message and "shape" not in message:
        with pytest.raises(error, match=message):
            Index(points, -1.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda i, y: Index(y, torch.nan), ValueError, "k must be a finite curvature"),
        (lambda i, y: Index(y, [-1.0, 1.0]), ValueError, "a curvature for each of the points'"),
        (lambda i, y: Index(y[0], -1.0), ValueError, r"points must have shape \[N, d\]"),
        (lambda i, y: Index(y, 1.0, manifold="lorentz"), ValueError, "at most 0"),
        (lambda i, y: Index(y, manifold="ball"), ValueError, "manifold must be one of"),
        (lambda i, y: Index(y, recall=95), ValueError, "recall must be from 0 to 1"),
        (lambda i, y: i.search(y, 301), ValueError, "count must be from 0 to the 300 rows"),
        (lambda i, y: i.search(y, 1.5), TypeError, "count must be an integer"),
        (lambda i, y: i.add(y.double()), TypeError, "would round these points"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(*small())


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "usearch", None)
    with pytest.raises(ModuleNotFoundError, match=r"fmgnn-fast\[index\]"):
        Index(torch.rand(3, 2))
    result = CliRunner().invoke(app, ["predict", "folder", "--out", "a.csv", "--approximate"])
    assert "fmgnn-fast[index]" in result.stderr


@pytest.mark.parametrize("space", ["euclidean", "hyperboloid", "product"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_saved_index_answers_alike_and_grows_on(space, dtype, method, tmp_path):
    k, manifold = SPACES[space]
    x, y = draw(430, 9, k, manifold, dtype).split([30, 400])
    (index := Index(y, k, manifold=manifold)).save(tmp_path / "index")
    for other in Index.load(tmp_path / "index"), pickle.loads(pickle.dumps(index)):
        assert repr(other) == repr(index)
        assert all(map(torch.equal, other.search(x, 10), index.search(x, 10)))
        other.add(x)
        assert other.search(x, 1).indices[:, 0].tolist() == list(range(400, 430))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["graph"], indirect=True)
def test_a_saved_index_opens_in_a_new_process(method, tmp_path):
    x, y = bush(64)
    (index := Index(y, -1.0)).save(tmp_path / "index")
    assert len(index._finders) > 1
    torch.save((x, *index.search(x, 10)), tmp_path / "answers")
    program = """
import sys, torch, fmgnn_fast
assert "usearch" not in sys.modules
x, *expected = torch.load("answers")
assert all(map(torch.equal, fmgnn_fast.Index.load("index").search(x, 10), expected))
assert not any(name.startswith(("fmgnn_fast.app", "torch_geometric")) for name in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_damaged_file_is_refused_or_unharmed(tmp_path):
    path, y = tmp_path / "index", draw(12, 2, -1.0)
    (index := Index(y, -1.0)).save(path)
    whole, errors = path.read_bytes(), []
    places = [*range(0, len(whole), 29), *range(len(whole) - 200, len(whole))]
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in places]
    for damaged in [b"", b"id,x\n1,2\n", whole[:-1], whole[:900], *flipped]:
        path.write_bytes(damaged)
        try:
            found = Index.load(path).search(y, 5)
        except ValueError as error:
            errors.append(str(error))
        else:  # the change was to a date, or to another field that says nothing of the content
            assert len(damaged) == len(whole)
            assert all(map(torch.equal, found, index.search(y, 5)))
    assert len(errors) > len(places) / 2
    assert all(error.startswith(f"{path} is damaged, or is not a saved index") for error in errors)


def test_a_later_format_is_refused(tmp_path):
    small()[0].save(path := tmp_path / "index")
    with zipfile.ZipFile(path) as archive:
        content = json.loads(archive.read("index.json"))
    assert content["format_version"] == 1
    with path.open("wb") as file:
        _archive.write(file, content | {"format_version": 2}, [])
    with pytest.raises(ValueError, match=r"has format version 2, .* upgrade"):
        Index.load(path)


def test_a_failed_save_keeps_the_old_file_and_a_good_one_its_permissions(tmp_path, monkeypatch):
    (path := tmp_path / "index").write_bytes(b"old")
    path.chmod(0o600)
    with monkeypatch.context() as patch:
        kill_at(patch, os, "fsync", 0, OSError(errno.ENOSPC, "No space left on device"))
        with pytest.raises(OSError, match=f"cannot write {path}: No space left"):
            small()[0].save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    small()[0].save(path)
    assert (len(Index.load(path)), path.stat().st_mode & 0o777) == (300, 0o600)
    with pytest.raises(ValueError, match="is not a plain file"):
        small()[0].save(tmp_path)


def test_a_save_clears_away_a_killed_one_and_spares_a_running_one(tmp_path):
    killed, running = (tmp_path / f".a[1].partial-{pid}-x" for pid in (2**30, os.getpid()))
    for folder in killed, running:
        folder.mkdir()
        (folder / "a[1]").write_bytes(b"half")
    small()[0].save(tmp_path / "a[1]")
    assert set(tmp_path.iterdir()) == {tmp_path / "a[1]", running}


def test_an_embeddings_factors_go_in_as_the_manual_says():
    factors = [(x := draw(50, 3, -1.0), -1.0)]
    index = Index(*zip(*factors, strict=True))
    assert all(index.search(q, 1).indices.tolist() == [[7]] for q in (x[7:8], [x[7:8]]))


@pytest.mark.parametrize("space", ["H4", "H3,S2"])
def test_predict_finds_an_embeddings_nearest_nodes(space, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    embed(tree(120), "distances", space=space, epochs=2, baseline=False).save("folder")
    monkeypatch.setattr(search, "monotonic", partial(next, counter(0, 200)))
    messages = []
    for options in "--out exact.csv", "--out near.csv --approximate":
        result = CliRunner().invoke(app, f"predict folder --top 3 --device cpu {options}".split())
        assert result.exit_code == 0, result.stderr or result.exception
        messages.append(result.stderr)
    assert messages[0].startswith("The exact search will take about 3 minutes. --approximate")
    assert messages[1].startswith("On a sample, the index finds")
    exact, near = (
        [line.split(",")[:2] for line in (tmp_path / name).read_text().splitlines()]
        for name in ("exact.csv", "near.csv")
    )
    assert near == exact


@pytest.mark.parametrize("model", ["fmgnn", "hgcn"])
def test_new_links_by_an_index_are_nearly_the_exact_ones(model, caplog):
    trained = small_fit(data := communities(), "link", model=model)
    with caplog.at_level(logging.INFO, "fmgnn_fast"):
        caplog.clear()
        exact = trained.new_links(data, 5)
        assert not caplog.text
        near = trained.new_links(data, 5, approximate=True)
        assert "the index finds" in caplog.text
    assert torch.equal(near.pairs[0], exact.pairs[0])
    assert (near.pairs[1] == exact.pairs[1]).double().mean() > 0.97


def test_gil_has_no_one_distance_to_index():
    trained = small_fit(data := communities(nodes=60), "link", model="gil")
    with pytest.raises(ValueError, match="its search must be exact"):
        trained.new_links(data, 5, approximate=True)
