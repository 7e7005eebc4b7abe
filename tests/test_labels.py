"""Numbers, tags and several labels: reading them, learning them, and what is reported."""

import csv
import json
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch_geometric.data import Data
from training_helpers import Killed, communities, kill_at, learner_for, small_fit
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.data.labels import labels_of
from fmgnn_fast.app.data.reading import read_graph
from fmgnn_fast.app.files.layout import Dialect, Layout
from fmgnn_fast.app.runs.result import pack
from fmgnn_fast.app.train.learner import Learner
from fmgnn_fast.app.train.targets import Numbers, Several, Tags, shift

NAN = float("nan")
OWN = {"self_weight": 0.9, "dropout": 0.0, "epochs": 60, "lr": 0.03, "hidden": 16}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def graph(label, nodes=600):
    """Half of the nodes are for the test. `label` makes `y` of the features and of noise."""
    random = torch.Generator().manual_seed(0)
    x, noise = torch.randn(nodes, 4, generator=random).double().split([3, 1], 1)
    part = torch.arange(nodes) % 6
    masks = {"train_mask": part < 2, "val_mask": part == 2, "test_mask": part > 2}
    edges = torch.randint(nodes, (2, nodes), generator=random)
    return Data(x.float(), edges, y=label(x, noise[:, 0]), **masks)


def mixed(x, noise):
    y = torch.stack([50 + 9 * x[:, 0] + noise, (x[:, 1] > 0).double(), x.argmax(1).double()], 1)
    y[::5, 0] = y[::7, 1] = y[::11, 2] = NAN
    return y


MIXED = {"price": "numbers", "sold": "classes", "kind": "classes"}
LABELS = {
    "numbers": (lambda x, noise: (x[:, 0] + noise / 4).exp(), None),
    "tags": (lambda x, noise: (x > 0.3).long(), None),
    "several": (mixed, MIXED),
}


def read(cells, dialect=Dialect(), name="y", **layout):  # noqa: B008
    """The label of a file whose column of this name has these cells."""
    Path("edges.csv").write_text("source,target\nn0,n1\n")
    columns = {"id": [f"n{i}" for i in range(len(cells))], name: cells}
    nodes = Path("nodes.parquet" if isinstance(cells, pa.Array) else "nodes.csv")
    if isinstance(cells, pa.Array):
        pq.write_table(pa.table(columns), nodes)
    else:
        with nodes.open("w", newline="") as file:
            csv.writer(file).writerows([[*columns], *zip(*columns.values(), strict=True)])
    layout = Layout(label=name, **layout)
    return read_graph(Path("edges.csv"), nodes, layout, dialect).every_label[0]


COMMA = Dialect(decimal_comma=True)
PRICES = [1e12 + i / 4 for i in range(30)]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ([*PRICES, "", "NA", " ?"], {}, [*PRICES, NAN, NAN, NAN]),
        (pa.array([*PRICES, None, NAN]), {}, [*PRICES, NAN, NAN]),
        (
            [f"{p}".replace(".", ",") for p in PRICES],
            {"dialect": COMMA},
            PRICES,
        ),
        ([f"{p:,.2f}" for p in PRICES], {}, PRICES),
        (["-$5", *(f"${70 * i:,}" for i in range(40))], {}, [-5, *range(0, 2800, 70)]),
        (
            [f"1.{i}00,5 €" for i in range(9)],
            {"dialect": COMMA, "kinds": {"y": "number"}},
            np.arange(9) * 100 + 1000.5,
        ),
        ([*range(1950, 2000)], {}, range(1950, 2000)),
        ([*range(20_999, 60_000, 1000)] * 4, {}, [*range(20_999, 60_000, 1000)] * 4),
        ([*PRICES, "-999.0"], {"unlabeled": ["-999"]}, [*PRICES, NAN]),
        ([*PRICES, -1], {"kinds": {"y": "number"}}, [*PRICES, -1]),
        ([1, 2, 5, 5, ""], {"kinds": {"y": "number"}}, [1, 2, 5, 5, NAN]),
    ],
    ids=range(11),
)
def test_numbers_are_read_with_all_their_digits(cells, options, expected):
    label = read(cells, **options)
    assert label.kind == "numbers"
    np.testing.assert_array_equal(label.values, expected)


def test_ratings_stay_classes_and_the_flag_is_named(caplog):
    with caplog.at_level("INFO"):
        assert read([1, 2, 3, 4, 5] * 9).kind == "classes"
    assert read(["", ""]).kind == "classes"
    assert "--numbers y" in caplog.text
    assert read(PRICES, kinds={"y": "category"}).kind == "classes"


def test_classes_that_count_up_need_few_labels_each():
    assert read([*range(40)] * 2).kind == "classes"


@pytest.mark.parametrize("name", ["zip", "Postal Code", "store_id", "storeId"])
def test_a_column_that_is_named_like_codes_is_not_taken_for_numbers(name):
    with pytest.raises(ValueError, match="named as codes are"):
        read([*range(10_001, 10_041)], name=name)
    assert read([*range(10_001, 10_041)], name="paid").kind == "numbers"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*PRICES, "sold"], "row 32: column y is 'sold', which is not a number"),
        ([*PRICES, "inf"], "not a number below 1e140"),
        ([f"{1000 + 7 * i:,}" for i in range(40)], "row 2: column y is '1,000'"),
        ([f"{'$€'[i % 2]}{i}" for i in range(40)], "Write all in one unit"),
        ([f"{i} kg" for i in range(40)], "'0 kg', which is not a number"),
        ([f"{i},5" for i in range(30)], "--decimal-comma"),
        ([*PRICES, -999], "--unlabeled=-999"),
        ([10_000 + i**3 for i in range(40)] * 4, "as codes do.* --numbers y.* --categories y"),
        ([*range(40)], "count up as classes do"),
        ([f"[{i}.5, 2.25]" for i in range(30)], "lists of numbers"),
        (pa.array([[0.125, 0.7], [0.4, 0.5]]), "lists of numbers"),
    ],
    ids=range(11),
)
def test_a_doubtful_number_is_refused_with_its_cause(cells, message):
    with pytest.raises(ValueError, match=message):
        read(cells)


LISTS = [["art", "b c"], ["art"], ["b c", "dé"], None, ["dé"]]


@pytest.mark.parametrize(
    "write",
    [
        *(mark.join for mark in (";", ", ", " | ")),
        json.dumps,
        str,
        lambda tags: str(np.array(tags)),
        lambda tags: str({*tags}),
        lambda tags: "{" + ",".join(f'"{t}"' if " " in t else t for t in tags) + "}",
        lambda tags: "c(" + json.dumps(tags, ensure_ascii=False)[1:-1] + ")",
        None,
    ],
    ids=range(10),
)
def test_lists_of_tags_are_read_however_they_were_saved(write):
    label = read([write(tags) if tags else "" for tags in LISTS] if write else pa.array(LISTS))
    assert (label.kind, label.names) == ("tags", ["art", "b c", "dé"])
    assert label.values.tolist() == [[1, 1, 0], [1, 0, 0], [0, 1, 1], [-1, -1, -1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("cells", "options", "names", "values"),
    [
        (["[]", '["a"]', "nan"], {}, ["a"], [[0], [1], [-1]]),
        (["[0, 1, 1]", "[1, 0, 0]"], {}, ["0", "1", "2"], [[0, 1, 1], [1, 0, 0]]),
        (["[0, null, 1]", "[1.0, nan, 0.0]"], {}, ["0", "1", "2"], [[0, -1, 1], [1, -1, 0]]),
        (["[True, False]", "[False  True]"], {}, ["0", "1"], [[1, 0], [0, 1]]),
        (pa.array([[True, False], [None, True]]), {}, ["0", "1"], [[1, 0], [-1, 1]]),
        (["a;b", "a", "b", "none", ""], {}, ["a", "b"], [[1, 1], [1, 0], [0, 1], [0, 0], [-1, -1]]),
        (["1,2,3", "1", "2"], {}, ["1", "2", "3"], [[1, 1, 1], [1, 0, 0], [0, 1, 0]]),
        (["a b", "B", "b"], {"kinds": {"y": "tags"}}, ["a", "b"], [[1, 1], [0, 1], [0, 1]]),
        (
            ["x, y;z", "x, y", "z"],
            {"kinds": {"y": "tags"}},
            ["x, y", "z"],
            [[1, 1], [1, 0], [0, 1]],
        ),
    ],
    ids=range(9),
)
def test_odd_lists_of_tags(cells, options, names, values):
    label = read(cells, **options)
    assert (label.names, label.values.tolist()) == (names, values)


@pytest.mark.parametrize(
    ("y", "kinds", "expected"),
    [
        (torch.tensor([0.0, 1.0, NAN]), None, ["classes"]),
        (torch.tensor([[1.0], [5.0], [NAN]]), None, ["numbers"]),
        (torch.arange(300) * 70, None, ["numbers"]),
        (torch.arange(300) % 60, None, ["classes"]),
        (torch.arange(300), None, ["classes"]),
        (10_000 + torch.arange(300) % 100 * 70, None, ["classes"]),
        (F.pad(torch.arange(100) * 70, (0, 200), value=-1), None, ["classes"]),
        (F.pad(torch.arange(100) * 70_000, (0, 200), value=-1), None, ["numbers"]),
        (torch.arange(3000) % 30 - 15, None, ["numbers"]),
        (torch.tensor([1, 5, -1]), "numbers", ["numbers"]),
        (torch.tensor([[0.0, 1.0], [1.0, NAN]]), None, ["tags"]),
        (np.array([[0.5, 1.0], [2.0, 0.0]]), None, ["numbers", "classes"]),
        ([[0, 1], [1, 0]], ["classes", "numbers"], ["classes", "numbers"]),
    ],
    ids=range(13),
)
def test_the_kinds_in_an_array(y, kinds, expected):
    assert [label.kind for label in labels_of(y, kinds)] == expected


def test_classes_that_became_floats_get_a_warning(caplog):
    labels_of([0, 1, 2, NAN])
    assert 'taken for numbers. Pass label_kinds="numbers" or label_kinds="classes"' in caplog.text


def test_tags_of_plus_and_minus_one_are_refused():
    with pytest.raises(ValueError, match="0 where it is absent"):
        labels_of([[1, -1], [-1, 1]])


@pytest.mark.parametrize(
    "label",
    [
        lambda x, noise: 1e12 + 5 * (x[:, 0] + noise / 4),
        lambda x, noise: 1e-30 * (x[:, 0] + noise / 4),
        lambda x, noise: 2e5 * (1.2 * x[:, 0] + noise / 4).exp(),
        lambda x, noise: (x[:, 0] + noise / 4).index_fill(0, torch.tensor([0]), 1e9),
    ],
    ids=["offset", "tiny", "skewed", "outlier"],
)
def test_numbers_come_back_in_their_units_with_intervals_that_cover(label):
    data = graph(label)
    small_fit(data, out="model", **OWN)
    model = fmgnn_fast.load("model")
    values, low, high = (x[data.test_mask].numpy() for x in model.predict(data))
    truth, report = data.y[data.test_mask].numpy(), model.report
    assert model.scores["metric"] == "mae"
    assert model.scores["test"] == pytest.approx(np.abs(values - truth).mean(), rel=1e-4, abs=0)
    assert report["r2"] == pytest.approx(metrics.r2_score(truth, values), abs=1e-4)
    assert report["test_interval"][0] < model.scores["test"] < report["test_interval"][1]
    assert max(model.scores["test"], report["baselines"]["linear_x"]) < (
        0.5 * report["baselines"]["median"]
    )
    assert 0.82 < report["coverage"] < 0.97
    assert report["coverage"] == pytest.approx(np.mean((low <= truth) & (truth <= high)), abs=0.01)


@pytest.mark.parametrize("held_out", [9, 40])
def test_the_intervals_hold_nine_in_ten_on_average(held_out):
    random, target, hits = np.random.default_rng(0), Numbers(0.0, 1.0, reach=30.0), []
    for _ in range(400):
        truth = random.lognormal(0, 2, (held_out + 50, 1))
        calibrated = target.calibrated(np.zeros((held_out, 1)), truth[:held_out])
        hits.append(np.mean(truth[held_out:] <= float(calibrated.predict(torch.zeros(1, 1)).high)))
    assert 0.885 < np.mean(hits) < 0.92
    assert target.calibrated(np.zeros((8, 1)), truth[:8]).predict(torch.zeros(1, 1)).low.isnan()


@pytest.mark.parametrize("kind", ["numbers", "tags", "several"])
def test_the_interval_of_a_score_holds_the_true_score(kind):
    random, numbers, tags = np.random.default_rng(0), Numbers(0.0, 1.0), Tags([0.0, 0.0], False)
    guesses = random.normal(size=(30_000, 3))
    truth = guesses + random.normal(size=guesses.shape) / 2
    truth[:, 1:] = truth[:, 1:] > 0
    target, columns = {
        "numbers": (numbers, slice(1)),
        "tags": (tags, slice(1, 3)),
        "several": (Several({"a": numbers, "b": tags}), slice(3)),
    }[kind]
    tables = guesses[:, columns], truth[:, columns]
    low, high = np.transpose([*map(target.interval, *(np.split(x, 200) for x in tables))])
    assert 0.9 < np.mean((low < target.score(*tables)) & (target.score(*tables) < high)) < 0.99


@pytest.mark.parametrize("split", ["folds", "no validation"])
def test_intervals_need_no_validation_mask(split):
    data = graph(lambda x, noise: x[:, 0] + noise)
    known = Data(data.x, data.edge_index, y=data.y.where(~data.test_mask, NAN))
    if split == "no validation":
        known.train_mask = ~data.test_mask
    _, low, high = small_fit(known, folds=2 * (split == "folds"), **OWN).predict(data)
    assert 0.8 < ((low < data.y) & (data.y < high))[data.test_mask].float().mean() < 0.99


def test_a_sum_of_skewed_features_is_learned_on_a_linear_scale():
    data = graph(lambda x, noise: 3 * x[:, 0].exp() + noise / 10)
    assert learner_for(data, "node").task.target.reach is not None
    data.x = data.x.exp()
    assert learner_for(data, "node").task.target.reach is None


def test_tags_are_scored_as_scikit_learn_does():
    data = graph(LABELS["tags"][0])
    model = small_fit(data, **OWN)
    truth = data.y[data.test_mask]
    tags, chances = (x[data.test_mask] for x in model.predict(data))
    assert (
        0.85 < model.scores["test"] == pytest.approx(metrics.f1_score(truth, tags, average="micro"))
    )
    assert model.report["auc"] == pytest.approx(metrics.roc_auc_score(truth, chances), abs=1e-4)
    assert model.report["baselines"]["logistic_x"] > 0.9


def test_each_of_several_labels_is_scored_where_it_is_known():
    data = graph(mixed)
    model = small_fit(data, label_kinds=MIXED, class_weights=True, **OWN)
    found, reports = model.predict(data), model.report["labels"]
    assert model.label_kinds == MIXED
    assert model.probabilities(data).keys() == {"sold", "kind"}
    for (name, report), y in zip(reports.items(), data.y.T, strict=True):
        tested = data.test_mask & ~y.isnan()
        score = metrics.mean_absolute_error if name == "price" else metrics.accuracy_score
        assert report["test_count"] == tested.sum()
        assert report["test"] == pytest.approx(score(y[tested], found[name][0][tested]))
    each = reports["price"]["r2"], reports["sold"]["test"], reports["kind"]["test"]
    assert min(each) > 0.8
    assert model.scores["test"] == pytest.approx(np.mean(each))


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("options", [{"batch_size": 64}, {"folds": 2}], ids=str)
def test_a_killed_run_ends_on_the_same_model(kind, options, monkeypatch):
    label, kinds = LABELS[kind]
    data = graph(label, 120)
    data = Data(data.x, data.edge_index, y=data.y)
    options = options | {"label_kinds": kinds, "epochs": 3}
    whole = small_fit(data, **options)
    with monkeypatch.context() as patch:
        patch.setattr("fmgnn_fast.app.runs.run._CHECKPOINT_PAUSE", 0)
        kill_at(patch, Learner, "step", 4)
        with pytest.raises(Killed):
            small_fit(data, out="run", **options)
    other = Data(data.x, data.edge_index, y=data.y.roll(1, 0))
    with pytest.raises(ValueError, match="cannot resume"):
        small_fit(other, out="run", resume=True, **options)
    small_fit(data, out="run", resume=True, **options)
    resumed = fmgnn_fast.load("run")
    assert (resumed.scores, resumed.report) == (whole.scores, whole.report)
    torch.testing.assert_close(resumed.predict(data), whole.predict(data), rtol=0, atol=0)


@pytest.mark.parametrize("kind", LABELS)
def test_other_test_labels_change_no_prediction(kind):
    label, kinds = LABELS[kind]
    data = graph(label, 240)
    first = small_fit(data, label_kinds=kinds)
    data.y[data.test_mask] = data.y[data.test_mask].flip(0) * (100 if kind == "numbers" else 1)
    second = small_fit(data, label_kinds=kinds)
    assert pack(first)[0]["target"] == pack(second)[0]["target"]
    torch.testing.assert_close(first.predict(data), second.predict(data), rtol=0, atol=0)
    assert first.scores["test"] != second.scores["test"]


def test_the_kept_seed_has_the_least_error():
    model = small_fit(graph(LABELS["numbers"][0], 240), seeds=3)
    assert model.scores["val"] == min(run["val"] for run in model.runs)


def test_masks_with_several_splits_make_a_run_for_each():
    data, part = communities(), (torch.arange(240)[:, None] // 4 + torch.arange(3)) % 3
    data.update({"train_mask": part == 0, "val_mask": part == 1, "test_mask": part == 2})
    runs = small_fit(data).runs
    assert len(runs) == 3
    for name in ("train_mask", "val_mask", "test_mask"):
        data[name] = data[name][:, 2]
    assert small_fit(data, seed=2).scores == runs[2]


@pytest.mark.parametrize("by_auc", [False, True])
def test_two_classes_get_the_area_under_the_roc_curve(by_auc):
    data = graph(lambda x, noise: (x[:, 0] + noise > 1).long())
    model = small_fit(data, epochs=10, by_auc=by_auc)
    chances = model.probabilities(data)[data.test_mask, 1]
    found = model.scores["test"] if by_auc else model.report["auc"]
    assert found == pytest.approx(metrics.roc_auc_score(data.y[data.test_mask], chances), abs=1e-4)
    assert model.report["baselines" if by_auc else "auc_baselines"]["majority"] == 0.5


@pytest.mark.parametrize("columns", [0, slice(None)], ids=["classes", "tags"])
def test_the_constant_baseline_ranks_no_rows_across_folds(columns):
    data = graph(lambda x, noise: (x[:, columns] > 0.8).long(), 101)
    model = small_fit(Data(data.x, data.edge_index, y=data.y), folds=3, epochs=1)
    assert model.report["auc_baselines"]["majority"] == 0.5


def test_the_expected_accuracy_follows_the_shares_of_the_unlabelled():
    random, recall = np.random.default_rng(0), np.array([0.7, 0.95, 0.95])

    def guessed(y):
        return np.where(random.random(len(y)) < recall[y], y, (y + 1) % 3)

    tested, others = np.arange(9000) % 3, random.choice(3, 10_000, p=[0.8, 0.1, 0.1])
    found = shift.expected_accuracy(guessed(tested), tested, guessed(others))
    assert found["unlabelled_accuracy"] == pytest.approx(0.75, abs=0.02)
    assert found["unlabelled_interval"][0] < 0.75 < found["unlabelled_interval"][1] < 0.85
    assert shift.expected_accuracy(guessed(tested), tested, guessed(tested)) == {}
    assert shift.expected_accuracy(0 * tested, tested, 0 * others) == {}
    assert shift.expected_accuracy(tested, tested, np.repeat([0, 1, 2], [15, 9, 6])) == {}


def test_the_expected_accuracy_has_an_honest_interval_from_20_labels_a_class():
    random, shares = np.random.default_rng(0), np.array([0.6, 0.2, 0.1, 0.05, 0.05])
    recall, tested = np.array([0.6, 0.8, 0.9, 0.95, 0.95]), np.arange(100) % 5

    def guessed(y):
        is_right = random.random(len(y)) < recall[y]
        return np.where(is_right, y, (y + random.integers(1, 5, len(y))) % 5)

    others = guessed(random.choice(5, 5000, p=shares))
    found = [shift.expected_accuracy(guessed(tested), tested, others) for _ in range(40)]
    low, high = np.transpose([each["unlabelled_interval"] for each in found])
    errors = np.array([each["unlabelled_accuracy"] for each in found]) - shares @ recall
    assert np.mean((low < shares @ recall) & (shares @ recall < high)) >= 0.9
    assert np.mean(high - low) < 0.4
    assert np.abs(errors).mean() < (recall.mean() - shares @ recall) / 2  # the test score's error


def succeed(words):
    result = CliRunner().invoke(app, f"{words} --edges edges.csv --nodes nodes.csv".split())
    assert result.exit_code == 0, result.output
    return result.stdout


@cache
def shop():
    """Rows of nodes with a price, a kind that is uneven among the unlabelled, and tags."""
    x = np.random.default_rng(0).normal(size=(300, 2))
    rows = [["id", "a", "b", "price", "kind", "=tags"]]
    for node, (a, b) in enumerate(x):
        tags = ";".join(["all", *["=big"] * int(a > 0), *["new"] * int(b > 0)])
        kind = "rare" if b > 1 else "usual" * (node < 60)
        rows.append([node, a, b, f"{1e6 + 100 * a:.2f}" * (node % 9 > 0), kind, tags])
    return rows


@pytest.mark.slow
def test_the_commands_predict_each_label_under_its_name():
    Path("edges.csv").write_text("".join(f"{i},{(i + 1) % 300}\n" for i in range(300)))
    with Path("nodes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(shop())
    train = "train --features a,b --folds 0 --epochs 40 --lr 0.03 --self-weight 0.9 --dropout 0"
    printed = succeed(f"{train} --label price --out one")
    assert all(word in printed for word in ("MAE", "R²", "the median", "intervals hold"))
    succeed("predict one --out one.csv --plot one.png")
    header, first, *_ = csv.reader(Path("one.csv").read_text().splitlines())
    assert header == ["id", "label", "low", "high"]
    assert float(first[1]) == pytest.approx(1e6 + 100 * shop()[1][1], abs=30)

    train += " --label price --label kind --label =tags --out all"
    assert "kind, tested on" in succeed(train)
    result = json.loads(succeed(f"{train} --resume --json"))
    assert [own["metric"] for own in result["labels"].values()] == ["mae", "accuracy", "micro_f1"]
    succeed("predict all --out all.csv --probabilities")
    header, *rows = csv.reader(Path("all.csv").read_text().splitlines())
    assert header == [
        *("id", "price", "price_low", "price_high", "kind", "kind_confidence", "p_kind_rare"),
        *("p_kind_usual", "'=tags", "p_=tags_=big", "p_=tags_all", "p_=tags_new"),
    ]
    truth = [sorted(row[-1].split(";")) for row in shop()[1:]]
    succeed("predict all --out all.parquet")
    lists = pq.read_table("all.parquet")["=tags"].to_pylist()
    assert np.mean([found == tags for found, tags in zip(lists, truth, strict=True)]) > 0.8
    assert [row[8].removeprefix("'").split(";") for row in rows] == lists
