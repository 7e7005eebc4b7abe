"""The scripts of examples/ run as they stand, and learn."""

import re
import runpy
from pathlib import Path

import pytest
from processes import torchrun

SCRIPTS = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
SLOW = ("embed_taxonomy", "fit_and_predict", "resnet", "sharded_tree", "transformer")
# The options of the scripts that would take too long.
SHORTENED = {"resnet": ["--epochs=2"], "transformer": ["--nodes=12", "--steps=80"]}
CASES = [
    pytest.param(script, id=script.stem, marks=[pytest.mark.slow] * (script.stem in SLOW))
    for script in SCRIPTS
]


@pytest.mark.parametrize("script", CASES)
def test_example_learns(script, capsys, monkeypatch, tmp_path):
    """Each ends by printing a score from 0 to 1, of which a guess would get a half at most."""
    for extra in re.findall(r"^(?:import|from) (geoopt|hypll)\b", script.read_text("utf-8"), re.M):
        pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    options = SHORTENED.get(script.stem, [])
    if "torchrun" in script.read_text("utf-8"):
        run = torchrun(2, script, *options)
        assert run.returncode == 0, run.stderr
        printed = run.stdout
    else:
        monkeypatch.setattr("sys.argv", [script.name, *options])
        runpy.run_path(str(script), run_name="__main__")
        printed = capsys.readouterr().out
    assert 0.85 <= float(printed.split()[-1]) <= 1
    assert not list(tmp_path.iterdir())
