"""Tables whose rows are divided among processes: fetching rows, and folders that hold them."""

import errno
import os
from unittest import mock

import pytest
import torch
from processes import in_processes
from safetensors.torch import load_file

from fmgnn_fast.app.files import tensor_file
from fmgnn_fast.app.files.folder import Slot
from fmgnn_fast.app.processes import sliced
from fmgnn_fast.app.processes.collectives import traffic
from fmgnn_fast.app.processes.division import ALONE, Division
from fmgnn_fast.app.runs.result import Result
from fmgnn_fast.app.runs.run import Run

TABLE = torch.arange(11 * 3.0).view(11, 3)
# By rank: repeats, none at all, and several axes.
ASKED = [torch.tensor([10, 3, 3, 0, 7, 10]), torch.empty(0).long(), torch.tensor([[3, 4], [1, 3]])]
SAVED = {
    "rows.table": TABLE,
    "rows.flags": torch.arange(11) % 3 == 0,
    "rows.short": torch.ones(1, 2).double(),
    "step": torch.tensor(7),
    "weights": torch.arange(5, dtype=torch.int32),
    "nothing": torch.empty(0, 4),
}


def fetched(division):
    shard, rows = TABLE[division.own].clone().requires_grad_(), ASKED[division.rank]
    before = traffic.sent
    lookup = division.look_up(rows)
    found = lookup.fetch(shard)
    found.square().sum().backward()
    sent = traffic.sent - before
    assert torch.equal(found, TABLE[rows])
    assert torch.equal(lookup.fetch(SAVED["rows.flags"][division.own]), rows % 3 == 0)
    assert shard.grad.is_sparse
    return shard.grad.to_dense(), sent


def fetched_among_all():
    division = Division.among_all()
    assert division.joined(division.rows(2)).tolist() == [0, 1]
    with pytest.raises(ValueError, match="in 1"):
        division.each(lambda: division.rank and int(f"in {division.rank}"))
    return fetched(division)


def gradient_of(asked):
    table = TABLE.clone().requires_grad_()
    sum(table[rows].square().sum() for rows in asked).backward()
    return table.grad


def test_a_lone_process_looks_its_rows_up_and_sends_nothing():
    gradient, sent = fetched(ALONE)
    assert torch.equal(gradient, gradient_of(ASKED[:1]))
    assert sent == 0
    assert ALONE.sliced(TABLE) is TABLE


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_owners_get_the_gradients_of_all_and_only_distinct_rows_travel(count):
    gradients, sent = zip(*in_processes(count, fetched_among_all), strict=True)
    for rank, gradient in enumerate(gradients):
        assert torch.equal(gradient, gradient_of(ASKED[:count])[rank::count])
    foreign = sum(int((ASKED[rank].unique() % count != rank).sum()) for rank in range(count))
    # Each pair of processes swaps a count. A row costs its number, itself and its gradient.
    assert sum(sent) == 8 * count * (count - 1) + foreign * (8 + 12 + 12)


@pytest.mark.parametrize("step", ["rename", "unlink"])
def test_a_checkpoint_that_is_being_set_aside_is_whole_in_one_place(tmp_path, step):
    (slot := Slot(tmp_path, "checkpoint")).write({}, SAVED)
    with mock.patch.object(type(tmp_path), step, side_effect=SystemExit), pytest.raises(SystemExit):
        slot.set_aside()
    (found,) = tmp_path.rglob("checkpoint.json")
    assert Slot(found.parent, "checkpoint").read()[1].keys() == SAVED.keys()


def test_the_tensors_file_is_one_of_safetensors(tmp_path):
    tensors = SAVED | {"turned": TABLE.T, "cell": TABLE[:1, 1], "é": TABLE.bfloat16()}
    tensor_file.write(path := tmp_path / "tensors", tensors)
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ValueError, match="does not fit its place"):
        tensor_file.read_header(path)


class Tables(Result):
    kind = "tables"


def is_divided(name):
    return name.startswith("rows.")


def shards_for(division):
    return {name: x[division.own] if is_divided(name) else x for name, x in SAVED.items()}


def go_on_and_save(out, resume):
    """Only the first process is given the folder, as if the others were on other machines."""
    division, restored = Division.among_all(), {}
    run = Run(Tables, out if division.rank == 0 else out / "elsewhere", resume, is_shared=True)

    def state():
        shards = shards_for(division).items()
        return {}, {name: division.sliced(x) if is_divided(name) else x for name, x in shards}

    with mock.patch.object(sliced, "_SLICE_BYTES", 50), run:
        run.describe({"seed": 0})
        run.restore(lambda _, tensors: restored.update(tensors), is_divided)
        torch.testing.assert_close(restored, shards_for(division) if resume else {}, rtol=0, atol=0)
        with (
            mock.patch.object(tensor_file, "as_bytes", side_effect=OSError(errno.ENOSPC, "full")),
            pytest.raises(OSError, match=r"cannot write .*: full"),
        ):
            run.save_if_due(state)
        run.save_if_due(state)


@pytest.mark.slow
def test_a_checkpoint_is_the_same_file_for_any_number_of_processes(tmp_path):
    in_processes(3, go_on_and_save, tmp_path, False)
    files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    torch.testing.assert_close(Slot(tmp_path, "checkpoint").read()[1], SAVED, rtol=0, atol=0)
    in_processes(2, go_on_and_save, tmp_path, True)
    go_on_and_save(tmp_path, True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == files
