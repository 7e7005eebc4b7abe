"""Every optimiser, and the parameters and gradients that the tests of all of them share."""

import inspect

import geoopt
import pytest
import torch

from fmgnn_fast import optim

every_optimizer = pytest.mark.parametrize("name", optim.__all__)
ROWS, WIDTH = 9, 5
MANIFOLDS = {
    "flat": lambda: None,
    "curvature": lambda: None,
    "lorentz": lambda: geoopt.Lorentz(1.7),
    "product": lambda: geoopt.ProductManifold(
        (geoopt.PoincareBall(0.8), 2), (geoopt.Euclidean(), ()), (geoopt.Sphere(), 2)
    ),
    "no kernel": geoopt.Sphere,
}
every_manifold = pytest.mark.parametrize("manifold", MANIFOLDS)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def table(manifold, device="cpu", dtype=torch.float32):
    start = 0.2 * randn(ROWS, WIDTH)
    if (made := MANIFOLDS[manifold]()) is None:
        return torch.nn.Parameter(start.to(device, dtype))
    points = geoopt.ManifoldParameter(made.projx(start).detach(), made)
    points.data = points.data.to(dtype)
    made.to(device, dtype)
    if device != "cpu":
        points = torch.nn.Parameter(points.detach().to(device))
        points.manifold = made
    return points


def optimizer_of(name, parameters, manifold="curvature", lr=0.05, **options):
    """With all the state that it can have."""
    kind = getattr(optim, name)
    if issubclass(kind, torch.optim.Adam):
        options = {"amsgrad": True, "betas": (0.8, 0.9), **options}
    elif "momentum" in inspect.signature(kind).parameters:
        options = {"momentum": 0.8, **options}
    return kind(parameters, lr, curvature=-1.0 if manifold == "curvature" else None, **options)


def gradient(seed, layout="dense"):
    """The sparse ones repeat an index, and have as many entries for each seed."""
    values, rows = 0.5 * randn(ROWS, WIDTH, seed=seed + 1), [seed % ROWS, 4, 1, 4]
    if layout == "dense":
        return values
    parts = {"rows": ([rows], values[:4]), "entries": ([rows, [0, 2, 3, 2]], values[:4, 0])}
    return torch.sparse_coo_tensor(*parts[layout], values.shape, check_invariants=True)


def take_steps(optimizer, seeds, layout="dense"):
    (parameter,) = optimizer.param_groups[0]["params"]
    for seed in seeds:
        parameter.grad = gradient(seed, layout).to(parameter.device, parameter.dtype)
        optimizer.step()
    return parameter.detach().clone()
