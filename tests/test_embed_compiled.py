"""`embed` through the Triton kernels as compiled, on the PTX executor."""

import pytest
import train_compiled
from embed_helpers import embed, side_by_side, tree

pytestmark = [pytest.mark.compiled, pytest.mark.slow]


@pytest.mark.parametrize(
    ("preserve", "edges", "steps"),
    [("hierarchy", tree(30), 4), ("distances", side_by_side(tree(20), tree(4)), 10)],
    ids=["hierarchy", "distances"],
)
def test_an_embedding_trains_and_scores_as_on_the_cpu(preserve, edges, steps):
    pytest.importorskip("triton", reason="Triton has no wheel for this platform")
    options, scores = {"space": "H5", "epochs": 1, "baseline": False, "held_out": False}, []
    found, reports = train_compiled.compare(
        lambda: scores.append(embed(edges, preserve, **options).scores)
    )
    assert len({step.compiled_loss for step in found}) == steps
    assert all(step.agrees for step in found), found
    assert len(reports) > steps
    score = "mean_rank" if preserve == "hierarchy" else "distortion"
    assert scores[1][score] == pytest.approx(scores[0][score])
