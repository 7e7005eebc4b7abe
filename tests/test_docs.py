"""The README's examples run, and what the manual points to is there."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
README_EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)


@pytest.mark.parametrize("code", README_EXAMPLES, ids=range(len(README_EXAMPLES)))
def test_example_trains(code):
    for extra in re.findall(r"^(?:import|from) (geoopt|hypll)\b", code, re.M):
        pytest.importorskip(extra)
    torch.manual_seed(0)
    names = {}
    exec(code, names)
    modules = [value for value in names.values() if isinstance(value, torch.nn.Module)]
    trained = [p for module in modules for p in module.parameters() if p.requires_grad]
    trained += [value for value in names.values() if isinstance(value, torch.nn.Parameter)]
    assert trained
    assert all(p.grad.to_dense().isfinite().all() for p in trained)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_named_files_exist(page):
    folders = "bench|csrc|examples|fmgnn_fast|kernels|tests"
    paths = re.findall(rf"(?<![\w/-])(?:{folders})/[\w/]+\.\w+", page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_example_of_adding_an_op_is_the_real_code():
    steps = re.findall(
        r"^\d\. \*\*.*?(?=^\S)", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.S | re.M
    )
    assert len(steps) == 5
    for step in steps:
        source = ROOT / re.search(r"`(\S+/\S+)`", step)[1]
        code = textwrap.dedent(step.partition("\n\n")[2]).strip()
        assert code
        assert code in source.read_text("utf-8"), source
