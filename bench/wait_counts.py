"""Counts what the host does in a warm step of a layer, and in a warm epoch of `fit`, with no GPU.

    python bench/wait_counts.py

It runs on the stand-in device of tests/stand_in_gpu, which needs the CPU build of torch. The graph
is generated, and `fit` has the settings that it would choose for it.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import stand_in_gpu

stand_in_gpu.install()

import torch  # noqa: E402
from stand_in_gpu.counts import counted  # noqa: E402
from tabulate import tabulate  # noqa: E402

from fmgnn_fast.app.data.dataset import as_dataset  # noqa: E402
from fmgnn_fast.app.data.generated import generate  # noqa: E402
from fmgnn_fast.app.train.defaults import recipe_for  # noqa: E402
from fmgnn_fast.app.train.fitting import prepare  # noqa: E402
from fmgnn_fast.app.train.loop import Loop  # noqa: E402
from fmgnn_fast.nn import FMGNN  # noqa: E402

GPU = torch.device("cuda", 0)
DATA = generate(1000, 4000, features=100, classes=7, words=10)
EPOCHS = 10  # to warm up, and then as many to count
SAMPLED = {"batch_size": 64, "max_batches": 4}


def layer_step() -> dict[str, float]:
    model, x, edges = FMGNN(100, 64, 2, 7).to(GPU), DATA.x.to(GPU), DATA.edge_index.to(GPU)
    for _ in range(2):
        with counted() as counts:
            torch.autograd.grad(model(x, edges).sum(), list(model.parameters()))
    return counts.totals()


def epoch(task: str, **settings: int) -> dict[str, float]:
    data = as_dataset(DATA, False, with_labels=task == "node")
    settings |= {"epochs": 3 * EPOCHS, "patience": 3 * EPOCHS, "folds": 0}
    loop = Loop(prepare(data, task, recipe_for(data, task, settings)[-1], GPU))
    steps = loop.run()
    for _ in range(2):
        with counted() as counts:
            for _ in range(EPOCHS * loop.batches):
                next(steps)
    return {name: total / EPOCHS for name, total in counts.totals().items()}


def main() -> None:
    rows = {
        "`FMGNN` on an `edge_index`": layer_step(),
        "`fit`, nodes": epoch("node"),
        "`fit`, links": epoch("link"),
        "`fit`, nodes in 4 mini-batches": epoch("node", **SAMPLED),
        "`fit`, links in 4 mini-batches": epoch("link", **SAMPLED),
    }
    print(tabulate([{"": name} | counts for name, counts in rows.items()], "keys"))


if __name__ == "__main__":
    main()
