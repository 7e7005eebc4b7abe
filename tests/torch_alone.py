"""What an install with `--no-deps` can do: a script, which `make test-wheel` also runs on one.

Every package but torch and those that torch requires is hidden first.
"""

import importlib
import pkgutil
import pydoc
import sys
import warnings

WITH_TORCH = {
    *("torch", "torchgen", "functorch", "nvidia", "cuda", "filelock", "fsspec", "jinja2"),
    *("markupsafe", "mpmath", "networkx", "setuptools", "sympy", "typing_extensions"),
}


def hide_other_packages():
    names = {module.name for module in pkgutil.iter_modules() if module.name[0] != "_"}
    others = names - sys.stdlib_module_names - WITH_TORCH - {"fmgnn_fast"}
    sys.modules.update(dict.fromkeys(others))
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")


def train(backend):
    """The losses of a few steps through `ops`, `lorentz` and both optimisers."""
    import torch

    from fmgnn_fast import Graph, lorentz, ops, optim, use_backend

    torch.manual_seed(0)
    x, y = (0.1 * torch.randn(2, 30, 4)).unbind()
    x, y = torch.nn.Parameter(x.clone()), torch.nn.Parameter(y.clone())
    graph = Graph.from_edge_index(torch.randint(30, (2, 90)), 30)
    optimizers = (
        optim.RiemannianAdam([x], lr=0.01, curvature=-1.0),
        optim.RiemannianSGD([y], lr=0.1, curvature=-1.0),
    )
    losses = []
    with use_backend(backend):
        for _ in range(3):
            ball = ops.expmap0(ops.aggregate(ops.logmap0(x, -1.0), graph), -1.0)
            lifted = lorentz.from_ball(x, -1.0), lorentz.from_ball(y, -1.0)
            loss = ops.cdist(ball, y, -1.0).mean() + lorentz.contrastive_loss(*lifted, -1.0)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
    return torch.tensor(losses)


def error_of(call):
    try:
        call()
    except (ModuleNotFoundError, SystemExit) as error:
        return str(error)
    raise AssertionError("it ran with torch alone")


def main():
    hide_other_packages()
    import torch

    import fmgnn_fast
    from fmgnn_fast.__main__ import main as command

    losses = train("cpu")
    torch.testing.assert_close(losses, train("reference"))
    assert losses[2] < losses[1] < losses[0]

    assert "pip install torch-geometric" in error_of(lambda: fmgnn_fast.nn)
    assert "fmgnn-fast[geoopt]" in error_of(lambda: importlib.import_module("fmgnn_fast.geoopt"))
    assert "without --no-deps" in error_of(lambda: fmgnn_fast.fit)
    assert "without --no-deps" in error_of(command)
    assert "use_backend" in pydoc.render_doc(fmgnn_fast)
    print("ops, lorentz and optim run with torch alone")


if __name__ == "__main__":
    main()
