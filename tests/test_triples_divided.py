"""`embed` and `predict` for a knowledge graph that several processes divide."""

import json
import os
import signal
from contextlib import ExitStack
from itertools import count
from unittest import mock

import numpy as np
import pytest
import torch
from processes import in_processes, outcomes_in_processes
from typer.testing import CliRunner

import fmgnn_fast
from fmgnn_fast.app.cli import app
from fmgnn_fast.app.embed import picture
from fmgnn_fast.app.embed.draws import HostDraws
from fmgnn_fast.app.embed.space import Space
from fmgnn_fast.app.embed.triples import order, sources, training
from fmgnn_fast.app.embed.triples.model import Frequencies
from fmgnn_fast.app.embed.triples.report import Judge
from fmgnn_fast.app.files import folder, tensor_file
from fmgnn_fast.app.files.folder import Slot
from fmgnn_fast.app.loading import load_shared
from fmgnn_fast.app.processes import ranks, sliced
from fmgnn_fast.app.processes.division import Division
from fmgnn_fast.app.runs import run

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def facts():
    """`[T, 3]`, with hubs, repeats, loops, and a symmetric relation 0."""
    random = np.random.default_rng(0)
    columns = (
        random.zipf(1.4, 400) % 90,
        random.integers(3, size=400),
        random.integers(90, size=400),
    )
    rows = np.stack(columns, 1)
    return random.permutation(np.vstack([rows, rows[rows[:, 1] == 0, ::-1]]))


TRAIN, TEST = np.split(facts(), [480])
TEST = np.vstack([TEST, [[90, 1, 1], [1, 0, 91], [1, 3, 2]]])  # these have new names
TINY = np.array([[0, 0, 1]])  # some processes get no triple, no entity and no move


def as_if_large():
    """Lowers the sizes from which a graph is sampled, shuffled in blocks and sent in slices."""
    stack = ExitStack()
    stack.enter_context(mock.patch.object(training, "_CANDIDATES", 20))
    stack.enter_context(mock.patch.object(order, "_LONGEST_TABLE", 100))
    stack.enter_context(mock.patch.object(sources, "_POOL", 300))
    stack.enter_context(mock.patch.object(sliced, "_SLICE_BYTES", 500))
    return stack


def gradients(triples, space):
    """Returns this process's triples and tables, and its loss and gradients in the tenth step."""
    division = Division.among_all()
    graph = sources.with_some_held_out(sources.gather(triples, None, None, division=division), 0)
    sizes = len(graph.ids), len(graph.relations)
    task = training.Completion(graph.parts["triples"], *sizes, 1, CPU, division=division)
    points = task.start(Space.parse(space), np.random.default_rng(0), CPU)
    rows = [torch.tensor(x.T) for x in graph.parts.values()]
    rows += [table.detach().clone() for table in points.tables]
    with torch.no_grad():  # at the origin, curvature would have no part in the loss
        points.tables.vectors.mul_(300)
    (draws := HostDraws()).start(0, 10)
    loss = task.find_gradients(points, draws, None)
    return rows, loss.detach(), [table.grad.to_dense() for table in points.tables]


def all_gradients():
    found = [gradients(TRAIN, "H8"), gradients(TRAIN, "E8"), gradients(TINY, "H2")]
    with as_if_large():
        return [*found, gradients(TRAIN, "H8")]


@pytest.mark.parametrize("processes", [2, 3])
def test_shares_loss_and_gradients_are_those_of_one_process(processes):
    by_rank = in_processes(processes, all_gradients)
    for (rows, loss, of_tables), *shares in zip(all_gradients(), *by_rank, strict=True):
        torch.testing.assert_close(sum(share[1] for share in shares), loss, rtol=1e-6, atol=0)
        for rank, (own_rows, _, own_gradients) in enumerate(shares):
            own = Division(rank, processes).own
            torch.testing.assert_close(own_rows, [x[own] for x in rows], rtol=0, atol=0)
            for found, whole in zip(own_gradients, of_tables, strict=True):
                rounding = 1e-6 * float(whole.abs().max())
                torch.testing.assert_close(found, whole[own], rtol=0, atol=rounding)


def embed(triples=TRAIN, **options):
    return fmgnn_fast.embed(triples=triples, dim=8, epochs=1, device="cpu", **options)


def embeddings(out):
    with as_if_large():
        found = embed(test=TEST, out=out)
    tiny = embed(TINY, test=[[1, 0, 0]])
    if ranks.count() > 1:
        with pytest.raises(ValueError, match="process 1 was given other triples"):
            embed(TRAIN[ranks.rank() % 2 :])
        with pytest.raises(ValueError, match="process 2 was given other settings"):
            embed(seed=ranks.rank() // 2)
    return found, tiny


def test_every_process_gets_the_saved_embedding_and_its_ranks_are_exact(tmp_path):
    (alone, tiny), by_rank = embeddings(None), in_processes(3, embeddings, tmp_path)
    saved = fmgnn_fast.load(tmp_path, "cpu")
    assert (saved.description, saved.ids) == (alone.description, alone.ids)
    assert np.array_equal(saved.known.numbers, alone.known.numbers)
    torch.testing.assert_close(saved.points, alone.points, rtol=0, atol=1e-3)
    for found, found_tiny in by_rank:
        assert (found.scores, found_tiny.scores) == (saved.scores, tiny.scores)
        assert torch.equal(found.new_tails([1, 90], 0).scores, saved.new_tails([1, 90], 0).scores)

    with as_if_large():
        graph = sources.with_some_held_out(sources.gather(TRAIN, None, TEST), 0)
    judge, reported = Judge(graph), dict(saved.scores)
    ranked = judge.tune_and_score(saved._scorer)
    commonest = judge.metrics(Frequencies(graph.parts["triples"], 92, 4, CPU))
    assert ranked["prior_weight"] == reported["prior_weight"]
    for part in ("valid", "test"):
        expected = judge.counts(part) | ranked[part] | {"frequency": commonest[part]}
        assert expected.items() < reported[part].items()


@pytest.fixture
def command(tmp_path):
    for name, rows in ("train", TRAIN), ("test", TEST):
        lines = (f"e{head}\tr{relation}\te{tail}\n" for head, relation, tail in rows)
        (tmp_path / f"{name}.tsv").write_text("".join(lines))
    files = f"--triples {tmp_path}/train.tsv --test {tmp_path}/test.tsv --out {tmp_path}/out"
    return f"embed {files} --dim 8 --epochs 1 --device cpu --json".split()


def invoked(*commands):
    """Returns the status, output and errors of each. `{rank}` stands for this process's."""
    words = ([word.format(rank=ranks.rank()) for word in command] for command in commands)
    results = (CliRunner().invoke(app, each, catch_exceptions=False) for each in words)
    return [(result.exit_code, result.stdout, result.stderr) for result in results]


def killed_in(command, victim, owner, name, calls):
    original, counter = getattr(owner, name), count()

    def call_or_die(*args):
        if ranks.rank() == victim and next(counter) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    with (
        mock.patch.object(run, "_CHECKPOINT_PAUSE", 0),
        mock.patch.object(owner, name, call_or_die),
    ):
        return invoked(command)[0]


def killed(command, moment):
    moments = {
        "sending a table": (2, Division, "joined_in_first", 200),
        "writing a table": (0, tensor_file, "as_bytes", 25),
        "between two files": (0, folder, "_sync", 10),
    }
    return killed_in(command, *moments[moment])


@pytest.mark.parametrize(
    ("moment", "then"),
    [("sending a table", 2), ("writing a table", 3), ("between two files", 1)],
)
def test_a_kill_ends_the_others_and_any_number_of_processes_resumes(
    command, tmp_path, moment, then
):
    out = tmp_path / "out"
    invoked(command)
    expected = fmgnn_fast.load(out, "cpu")
    outcomes = outcomes_in_processes(3, killed, command, moment, timeout=60)
    assert [outcome[0] for outcome in outcomes].count(-signal.SIGKILL) == 1
    survivors = [outcome for outcome in outcomes if outcome[0] == 1]
    assert ["Error: another process" in errors for _, _, errors in survivors] == [True, True]
    assert torch.equal(fmgnn_fast.load(out, "cpu").points, expected.points)
    assert Slot(out, "checkpoint").read()[1]["step"] > 0

    (first,), *_ = in_processes(then, invoked, [*command, "--resume"])
    assert "starts anew" not in first[2]
    resumed = fmgnn_fast.load(out, "cpu")
    assert json.loads(first[1]).items() > resumed.scores.items()
    torch.testing.assert_close(resumed.points, expected.points, rtol=0, atol=1e-3)
    assert len(list(out.iterdir())) == 2


def test_only_the_first_process_reports_and_all_name_bad_input(command, tmp_path):
    text = (tmp_path / "train.tsv").read_text()
    (tmp_path / "gap.tsv").write_text(f"{text}e1\tr1\t\n")
    (tmp_path / "only-0.tsv").write_text(text)
    for rank in range(2):
        (tmp_path / f"part-{rank}.tsv").write_text("".join(text.splitlines(True)[:: 1 - 2 * rank]))
    (tmp_path / "tree.csv").write_text("child,parent\ncat,animal\ndog,animal\n")
    causes = {"gap": "row 481", "only-{rank}": "there is no file", "part-{rank}": "other files"}
    bad = [["embed", "--triples", f"{tmp_path}/{name}.tsv"] for name in causes]
    tree = f"embed --edges {tmp_path}/tree.csv --preserve hierarchy --space H2 --epochs 1 --json"
    good = [command, [*command, "--resume"], [*command, "--start", f"{tmp_path}/out"], tree.split()]
    first, second = in_processes(2, invoked, *good, *bad)

    assert second[:4] == [(0, "", "")] * 4
    assert first[0][:2] == first[1][:2]
    assert ["first works alone" in errors for *_, errors in first[:4]] == [False, False, True, True]
    assert json.loads(first[2][1])["start"]["new_entities"] == 0
    assert json.loads(first[3][1])["nodes"] == 3
    for outcomes in first, second:
        for (status, _, errors), cause in zip(outcomes[4:], causes.values(), strict=True):
            assert (status, cause in errors) == (1, True), errors


def tied_embedding():
    """Many entities share a point, and large biases make other scores equal only once rounded."""
    embedding = embed(test=TEST, baseline=False)
    vectors, biases, _ = embedding._scorer.tables
    vectors[10:40], biases[:80] = vectors[10].clone(), 1e6
    return embedding


def predicted(commands):
    with as_if_large(), mock.patch.object(picture, "MOST_POINTS", 50):
        outcomes = invoked(*commands)
        held = load_shared(commands[0][1].format(rank=ranks.rank()), CPU)
    return outcomes, len(held.points), held.known.numbers


def test_processes_divide_predict_and_write_what_a_lone_one_does(tmp_path):
    """Only the first process has the folders, the queries and a place for the outputs."""
    own, first = f"{tmp_path}/{{rank}}", tmp_path / "0"
    (whole := tied_embedding()).save(first / "tied")
    embed(TINY).save(first / "tiny")
    (damaged := embed(TINY))._scorer.tables.vectors[1] = torch.nan
    damaged.save(first / "damaged")
    asked = (f"{n},{n % 4},?\n?,{n % 3},{n}\n{n},1,{91 - n}\n" for n in range(0, 92, 7))
    (first / "tied.csv").write_text("".join(["head,relation,tail\n", *asked]))
    (first / "tiny.csv").write_text("head,relation,tail\n0,0,?\n?,0,0\n1,0,0\n")

    def commands(out):
        out.mkdir()
        tied, tiny = (f"{own}/{name} --triples {own}/{name}.csv" for name in ("tied", "tiny"))
        words = [
            f"{tied} --out {out}/few.csv --top 7 --embeddings {out}/x.csv --plot {out}/x.png",
            f"{tied} --out {out}/all.csv --top 99 --embeddings {out}/x.vec",
            f"{tiny} --out {out}/tiny.csv --embeddings {out}/tiny.tsv",
            f"{own}/tiny --triples {own}/tied.csv --out {out}/unknown.csv",
            f"{own}/damaged --embeddings {out}/damaged.csv",
        ]
        return [f"predict {each} --device cpu".split() for each in words]

    alone = predicted(commands(tmp_path / "alone"))[0]
    assert [status for status, *_ in alone] == [0, 0, 0, 1, 1]
    by_rank = in_processes(3, predicted, commands(tmp_path / "divided"))
    for rank, (outcomes, entities, triples) in enumerate(by_rank):
        assert [status for status, *_ in outcomes] == [0, 0, 0, 1, 1]
        assert "is not in the embedding's entities" in outcomes[3][2]
        assert "vectors is not a finite table of shape [2, 8]" in outcomes[4][2]
        assert entities == len(whole.ids[rank::3])
        assert np.array_equal(triples, whole.known.numbers[:, rank::3])
    expected, found = (
        {file.name: file.read_bytes() for file in (tmp_path / out).iterdir()}
        for out in ("alone", "divided")
    )
    assert len(expected) == 7
    assert found == expected
