"""An experiment's finished runs stand only for the data that they were made on."""

import shutil

import pytest
import torch
from public_files import write_disease

from fmgnn_fast.app.data.dataset import DataError
from fmgnn_fast.app.data.sources import Source
from fmgnn_fast.app.experiments.runner import Runner


def test_finished_runs_are_refused_for_other_data_and_need_none(tmp_path, monkeypatch):
    def result(value):
        runner = Runner("Disease", "link", tmp_path / "data", tmp_path, torch.device("cpu"))
        return runner.remembered({"run": 1}, lambda: value)

    def offline(*args):
        raise OSError

    write_disease(tmp_path / "data", "LP")
    assert (result("first"), result("second")) == ("first", "first")
    (edges,) = (tmp_path / "data").rglob("*.edges.csv")
    edges.write_text(edges.read_text() + "1,2\n")
    with pytest.raises(DataError, match=r"made on other files.*choose another --out"):
        result("third")
    shutil.rmtree(tmp_path / "data")
    monkeypatch.setattr(Source, "fetch", offline)
    assert result("fourth") == "first"
