"""The manual's examples run, and its links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLES = [
    pytest.param(code, id=f"{page}-{number}")
    for page in (
        "README.md",
        *(f"docs/{n}.md" for n in ("examples", "optim", "porting", "lorentz")),
    )
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    )
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_trains(code):
    for extra in re.findall(r"^(?:import|from) (geoopt|hypll)\b", code, re.M):
        pytest.importorskip(extra)
    torch.manual_seed(0)
    names = {}
    # PyG's Sequential imports its caller, and failing that runs the last Sequential's forward.
    exec(compile(code, __file__, "exec"), names)
    modules = [value for value in names.values() if isinstance(value, torch.nn.Module)]
    trained = [p for module in modules for p in module.parameters() if p.requires_grad]
    trained += [value for value in names.values() if isinstance(value, torch.nn.Parameter)]
    assert trained
    assert all(p.grad.to_dense().isfinite().all() for p in trained)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
