"""The offset, the unit and the type of a feature or of the weights change no result."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.testing import assert_close
from torch_geometric.data import Data
from training_helpers import Killed, communities, kill_at, small_fit

import fmgnn_fast
from fmgnn_fast.app.data.dataset import as_dataset
from fmgnn_fast.app.data.features import Scaling
from fmgnn_fast.app.files import spill
from fmgnn_fast.app.train.learner import Learner

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

NODES, NANOSECONDS = 80, 1_760_000_000_000_000_077
NO_EDGES = torch.zeros(2, 0, dtype=torch.long)
STEPS = np.random.default_rng(0).permutation(2 * NODES).reshape(NODES, 2)
FORMS = {
    "float64": lambda x: torch.from_numpy(9e11 + x),
    "an array": lambda x: (9e11 + x[::-1])[::-1],
    "a list": lambda x: (9e11 + x).tolist(),
    "sparse": lambda x: torch.from_numpy(9e11 + x).to_sparse(),
    "scipy": lambda x: sparse.csc_array(9e11 + x),
    "int32": lambda x: torch.from_numpy(2**30 + x).int(),
    "sparse int32": lambda x: torch.from_numpy(2**30 + x).int().to_sparse_csr(),
    "uint32": lambda x: (2**31 + x).astype(np.uint32),
    "nanoseconds": lambda x: torch.from_numpy(np.add(x, [NANOSECONDS, 0])),
    "sparse nanoseconds": lambda x: torch.from_numpy(x - [0, NANOSECONDS]).to_sparse(),
    "dates": lambda x: (x + NANOSECONDS).astype("datetime64[ns]"),
    "uint64": lambda x: x.astype(np.uint64) + np.uint64(2**64 - 200),
    "huge": lambda x: torch.from_numpy(x * [1e50, 1e250]),
    "tiny": lambda x: torch.from_numpy(x * [1e-50, 1e-250]),
    "the ends of float32": lambda x: torch.from_numpy((x - 80) * [2.0**-149, 2.0**121]).float(),
}


def table(x):
    return as_dataset(Data(x, NO_EDGES, num_nodes=np.shape(x)[0]), directed=False)


@pytest.mark.pairwise
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["balanced", "standard", "rank", "words"])
def test_a_scaling_keeps_every_digit_and_holds_for_later_rows(form, name, monkeypatch):
    monkeypatch.setattr(spill, "SLICE_ELEMENTS", 50)
    plain, given = table(torch.from_numpy(STEPS)), table(FORMS[form](STEPS))
    expected, scaling = Scaling.fitted(name, plain).apply(plain), Scaling.fitted(name, given)
    assert_close(scaling.apply(given).to_dense(), expected.to_dense(), atol=1e-4, rtol=0)
    later = scaling.apply(table(FORMS[form](STEPS[7:9])))
    assert_close(later.to_dense(), expected.to_dense()[7:9], atol=1e-4, rtol=0)


@pytest.mark.parametrize("unit", [1e-250, 1e250])
def test_words_may_have_any_unit(unit):
    words = torch.from_numpy(STEPS * (STEPS > 120)).double()
    plain, given = table(words), table((words * unit).to_sparse())
    assert_close(*(Scaling.fitted("words", one).apply(one) for one in (plain, given)))


@pytest.mark.parametrize("offset", [9e11, NANOSECONDS])
@pytest.mark.parametrize("graph", ["random", "a ring of alternating classes"])
def test_a_feature_that_decides_the_class_is_learned_saved_and_applied(offset, graph, tmp_path):
    node = torch.arange(NODES)
    edges = torch.stack([node, node.roll(1)])
    if graph == "random":
        edges = torch.randint(NODES, (2, 240), generator=torch.Generator().manual_seed(0))
    data = Data(torch.from_numpy(offset + 40 * (node.numpy() % 2))[:, None], edges, y=node % 2)
    assert small_fit(data, epochs=30, folds=2, lr=0.03, out=tmp_path).scores["test"] == 1
    others = Data(data.x[1:], NO_EDGES)
    assert torch.equal(fmgnn_fast.load(tmp_path).predict(others).classes, data.y[1:])


@pytest.mark.parametrize(
    ("x", "scaling", "message"),
    [
        (STEPS * 1e300, "balanced", r"finite, and below 1e\+290, but row 0"),
        (np.where(STEPS > 150, -(2**63), STEPS).astype("datetime64[s]"), "balanced", "finite"),
        (STEPS * 1e200, "unit", "exceeds 3e38, too much for the scaling unit"),
    ],
)
def test_a_feature_that_cannot_be_scaled_is_refused(x, scaling, message):
    with pytest.raises(ValueError, match=message):
        Scaling.fitted(scaling, table(x))


def test_features_that_were_rounded_beforehand_are_pointed_out(caplog):
    y = torch.arange(NODES) % 2
    small_fit(Data((9e11 + 40 * y[:, None].double()), NO_EDGES, y=y))
    assert "the same features" not in caplog.text
    small_fit(Data((9e11 + 40 * y[:, None]).double(), NO_EDGES, y=y))
    assert "the same features" in caplog.text


@pytest.mark.parametrize("form", ["float64", "nanoseconds"])
def test_a_run_is_not_resumed_on_features_with_other_last_digits(form, tmp_path, monkeypatch):
    first, second = (
        Data(FORMS[form](x), NO_EDGES, y=torch.arange(NODES) % 2)
        for x in (STEPS, np.add(STEPS, [1, 0]))
    )
    kill_at(monkeypatch, Learner, "step", 1)
    with pytest.raises(Killed):
        small_fit(first, out=tmp_path, model="mlp")
    with pytest.raises(ValueError, match="other digits of the features"):
        small_fit(second, out=tmp_path, model="mlp", resume=True)


def weighted(unit, features=False):
    data = communities(features)
    data.edge_weight = unit * (0.5 + data.edge_index.sum(0).double() % 3 / 2)  # the median is 1
    return data


@pytest.mark.parametrize("unit", [1e-60, 1e-6, 9e11, 1e38, 1e60])
@pytest.mark.parametrize("task", ["node", "link"])
@pytest.mark.parametrize("options", [{}, {"batch_size": 500}, {"model": "hybrid-gcn"}], ids=str)
def test_weights_may_have_any_unit(unit, task, options, tmp_path):
    options = options | {"rerank": False}
    plain = small_fit(weighted(1), task, **options)
    found = small_fit(weighted(unit), task, out=tmp_path, **options)
    assert (found.scores, found.report) == (plain.scores, plain.report)
    assert_close(fmgnn_fast.load(tmp_path).embed(weighted(unit)), plain.embed(weighted(1)))


def test_weights_far_from_the_others_stay_links_or_are_refused():
    data = weighted(1)
    source, target = data.edge_index[:, 0].tolist()
    is_odd = (data.edge_index == source).any(0) & (data.edge_index == target).any(0)
    data.edge_weight[is_odd] = 1e-60
    suggested = small_fit(data, "link").new_links(data, 240, torch.tensor([source])).pairs[1]
    assert target not in suggested
    data.edge_weight[is_odd] = 1e60
    with pytest.raises(ValueError, match="add up to over 3e38 times 1, the weight_unit"):
        small_fit(data, "link")
