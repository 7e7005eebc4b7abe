"""Sharded parameters take the unsharded step, keep their manifolds, and resume from checkpoints."""

import contextlib
import copy
import importlib
import io
import itertools
import pickle
import runpy
from pathlib import Path
from unittest import mock

import geoopt
import pytest
import torch
import torch.distributed as dist
from optimizers import MANIFOLDS, ROWS, WIDTH, gradient, optimizer_of, randn, table, take_steps
from processes import in_processes
from shards import counted_collectives, mesh_of, spread
from torch.testing import assert_close

from fmgnn_fast import _replaced_parameters, nn, ops, optim

dtensor = pytest.importorskip("torch.distributed.tensor")
checkpoint = pytest.importorskip("torch.distributed.checkpoint")
checkpoints = pytest.importorskip("torch.distributed.checkpoint.state_dict")
fsdp = pytest.importorskip("torch.distributed.fsdp")

FLATTENED = checkpoints.StateDictOptions(flatten_optimizer_state_dict=True)


class Table(torch.nn.Module):
    def __init__(self, points):
        super().__init__()
        self.points = points

    def forward(self, slopes):
        return (self.points * slopes).sum()


def sharded(model):
    return fsdp.fully_shard(model, mesh=mesh_of())


def train(model, optimizer, seeds):
    for seed in seeds:
        model(gradient(seed)).backward()
        optimizer.step()
        optimizer.zero_grad()


def take_steps_from_start(name, manifold, seeds, layout="dense"):
    optimizer = optimizer_of(name, [table(manifold)], manifold, stabilize=2)
    return take_steps(optimizer, seeds, layout)


def with_fully_shard(name, manifold, rows=ROWS):
    """Each process has a batch of its own. The run goes on from a whole state dict half way."""

    def make():
        points = table(manifold)
        points.data = points.data[:rows]
        return Table(points)

    model, whole = sharded(make()), make()
    plain = optimizer_of(name, whole.parameters(), manifold, stabilize=2)
    options, saved = checkpoints.StateDictOptions(full_state_dict=True), None
    for seeds in (0, 2), (4, 6):
        optimizer = optimizer_of(name, model.parameters(), manifold, stabilize=2)
        if saved:
            checkpoints.set_optimizer_state_dict(model, optimizer, saved, options=options)
        for seed in seeds:
            model(gradient(seed + dist.get_rank())[:rows]).backward()
            whole((gradient(seed) + gradient(seed + 1))[:rows] / 2).backward()
            for each in optimizer, plain:
                each.step()
                each.zero_grad()
        saved = checkpoints.get_optimizer_state_dict(model, optimizer, options=options)
    assert_close(model.points.full_tensor(), whole.points.data)


def placed_table(manifold, placements, mesh):
    points = torch.nn.Parameter(spread(start := table(manifold), mesh, placements))
    points.manifold = getattr(start, "manifold", None)
    return points


def with_placements(name, manifold, placement):
    """The gradient is a pending sum. The run goes on from an unsharded one's state."""
    mesh = mesh_of()
    plain = optimizer_of(name, [table(manifold)], manifold, stabilize=2)
    points = placed_table(manifold, [placement], mesh)
    points.detach().copy_(spread(take_steps(plain, [0]), mesh, [placement]).detach())
    optimizer = optimizer_of(name, [points], manifold, stabilize=2)
    optimizer.load_state_dict(plain.state_dict())
    for seed in 1, 2:
        points.grad = spread(gradient(seed), mesh, [dtensor.Partial()]).detach()
        optimizer.step()
    assert points.placements == (placement,)
    assert_close(points.full_tensor(), take_steps(plain, [1, 2]))
    plain.load_state_dict(optimizer.state_dict())
    assert_close(take_steps(plain, [3]), take_steps_from_start(name, manifold, range(4)))


def with_grad_scaler(name):
    model = sharded(Table(table("curvature")))
    optimizer = optimizer_of(name, model.parameters(), fused=True)
    scaler, overflow = torch.amp.GradScaler("cpu"), torch.zeros(ROWS, 1)
    overflow[0] = torch.inf  # in the first process's rows only
    for slopes in gradient(5) + overflow, gradient(0), gradient(1):
        optimizer.zero_grad()
        scaler.scale(model(slopes)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(model.points.full_tensor(), take_steps_from_start(name, "curvature", range(2)))


def with_what_is_refused(name):
    points = placed_table("flat", [dtensor.Partial()], mesh_of())
    points.grad = points.detach().clone()
    with pytest.raises(ValueError, match="must be sharded or replicated"):
        optimizer_of(name, [points]).step()
    for manifold, views in itertools.product(["curvature", "lorentz", "flat"], [False, True]):
        model = fsdp.FullyShardedDataParallel(
            Table(table(manifold)), device_id=torch.device("cpu"), use_orig_params=views
        )
        if manifold == "flat":
            optimizer_of(name, model.parameters(), manifold)
            continue
        with pytest.raises(ValueError, match=r"has flattened a parameter.*use fully_shard"):
            optimizer_of(name, model.parameters(), manifold)


def with_dense_gradients():
    for name in optim.__all__:
        for manifold in MANIFOLDS:
            with_fully_shard(name, manifold)
            for placement in dtensor.Shard(0), dtensor.Shard(1), dtensor.Replicate():
                with_placements(name, manifold, placement)
        with_fully_shard(name, "product", rows=1)  # the second process has none
        with_grad_scaler(name)
        with_what_is_refused(name)


@pytest.mark.slow
def test_sharded_parameters_take_the_unsharded_step():
    in_processes(2, with_dense_gradients)


def with_sparse_gradients():
    mesh = mesh_of()
    for name, manifold, layout, dim in itertools.product(
        optim.__all__, ["curvature", "no kernel"], ["rows", "entries"], [0, 1]
    ):
        points = placed_table(manifold, [dtensor.Shard(dim)], mesh)
        with counted_collectives() as collectives:
            found = take_steps(optimizer_of(name, [points], manifold, stabilize=2), [0, 8], layout)
        assert bool(collectives) == (dim == 1)
        assert_close(found.full_tensor(), take_steps_from_start(name, manifold, [0, 8], layout))


def test_each_process_takes_its_rows_of_a_sparse_gradient():
    in_processes(2, with_sparse_gradients)


def with_a_checkpoint(folder, seeds):
    """Goes on from each checkpoint that there is, and leaves a new one."""
    found = {}
    for name, manifold in itertools.product(optim.__all__, ["curvature", "product"]):
        model, options = Table(table(manifold)), FLATTENED if manifold == "product" else None
        model = sharded(model) if dist.is_initialized() else model
        optimizer = optimizer_of(name, model.parameters(), manifold, stabilize=2)
        before, after = (folder / f"{name}-{manifold}-{step}" for step in (seeds[0], seeds[-1] + 1))

        def state(model=model, optimizer=optimizer, options=options):
            parts = checkpoints.get_state_dict(model, optimizer, options=options)
            return dict(zip(["model_state_dict", "optim_state_dict"], parts, strict=True))

        if before.exists():
            optimizer.stabilize()  # this must not pass for a state to load into
            checkpoint.load(loaded := state(), checkpoint_id=before)
            checkpoints.set_state_dict(model, optimizer, **loaded, options=options)
        train(model, optimizer, seeds)
        checkpoint.save(state(), checkpoint_id=after)
        found[name, manifold] = model.points.detach()
    return None if dist.is_initialized() else found


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_resumes_with_another_number_of_processes(tmp_path):
    in_processes(2, with_a_checkpoint, tmp_path, range(3))
    in_processes(4, with_a_checkpoint, tmp_path, range(3, 5))  # the last process has no row
    for (name, manifold), found in with_a_checkpoint(tmp_path, range(5, 7)).items():
        assert_close(found, take_steps_from_start(name, manifold, range(7)))


def run_the_example(folder, steps):
    """Returns the score that the first process prints."""
    script = Path(__file__).parents[1] / "examples" / "sharded_tree.py"
    with (
        mock.patch("sys.argv", [script.name, f"--checkpoint={folder}", f"--steps={steps}"]),
        mock.patch("torch.cuda.device_count", return_value=0),
        mock.patch.object(dist, "init_process_group"),  # this process has joined one
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(script))
    return printed.getvalue().rpartition(" ")[2]


@pytest.mark.slow
def test_the_example_goes_on_from_its_checkpoint(tmp_path):
    in_processes(1, run_the_example, tmp_path / "tree", 60)
    assert float(in_processes(2, run_the_example, tmp_path / "tree", 1)[0]) >= 0.85


class WithItsOwnSetattr(Table):
    """FSDP2 assigns to such a module as a user would, in each pass."""

    def __setattr__(self, name, value):
        super().__setattr__(name, value)


def filled(model):
    model.to_empty(device="cpu")
    whole = checkpoints.StateDictOptions(full_state_dict=True)
    checkpoints.set_model_state_dict(model, {"points": table("lorentz").data}, options=whole)
    return model


def by_rows(_, module, mesh):
    module.points = torch.nn.Parameter(spread(module.points, mesh, [dtensor.Shard(0)]))


def distributed(model, divide=None):
    def replicated(_, inputs, mesh):
        return dtensor.distribute_tensor(inputs[0], mesh)

    return dtensor.distribute_module(model, mesh_of(), divide, replicated)


STRIPPED = {
    "fully_shard": sharded,
    "a deep copy": lambda model: sharded(copy.deepcopy(model)),
    "a pickle": lambda model: sharded(pickle.loads(pickle.dumps(model))),
    "a copy of a stripped one": lambda model: filled(sharded(copy.deepcopy(model.to("meta")))),
    "its own __setattr__": lambda model: sharded(WithItsOwnSetattr(model.points)),
    "distribute_module": distributed,
    "distribute_tensor": lambda model: distributed(model, by_rows),
}


def with_each_way_to_strip():
    expected = take_steps_from_start("RiemannianAdam", "lorentz", range(2))
    for way, strip in STRIPPED.items():
        model = strip(Table(table("lorentz")))
        model(gradient(0)).backward()
        for theirs in geoopt.optim.RiemannianAdam, geoopt.optim.RiemannianSGD:
            with pytest.raises(TypeError, match=r"as if it were flat.*from fmgnn_fast.optim"):
                theirs(model.parameters(), lr=0.1).step()
        model.zero_grad()
        train(model, optimizer_of("RiemannianAdam", model.parameters(), "", stabilize=2), range(2))
        assert_close(model.points.full_tensor(), expected, msg=way)

    model = sharded(Table(table("lorentz")).to("meta"))
    optimizer = optimizer_of("RiemannianAdam", model.parameters(), "", stabilize=2)
    train(filled(model), optimizer, range(2))  # the optimiser came before the values
    assert_close(model.points.full_tensor(), expected)

    flat = sharded(Table(geoopt.ManifoldParameter(randn(ROWS, WIDTH))))
    train(flat, geoopt.optim.RiemannianSGD(flat.parameters(), lr=1.0), [0])
    assert_close(flat.points.full_tensor(), randn(ROWS, WIDTH) - gradient(0))


def test_a_stripped_parameter_is_never_updated_as_flat():
    in_processes(2, with_each_way_to_strip)


def with_a_table_distributed_by_hand():
    def by_hand(manifold):
        points = dtensor.distribute_tensor(table(manifold), mesh_of(), [dtensor.Shard(0)])
        return torch.nn.Parameter(points)

    held, flat = Table(by_hand("lorentz")), sharded(Table(table("flat")))
    cases = [("lorentz", by_hand("lorentz")), ("lorentz", held.points), ("flat", by_hand("flat"))]
    for manifold, points in cases:
        ours = optimizer_of("RiemannianAdam", [points, flat.points], manifold, stabilize=2)
        for optimizer in ours, geoopt.optim.RiemannianSGD([points], lr=0.1):
            with pytest.raises(RuntimeError, match=r"may have lost a manifold.*parameter.manifold"):
                optimizer.step()
        points.manifold = MANIFOLDS[manifold]()
        points.grad = spread(gradient(0), points.device_mesh, points.placements).detach()
        ours.step()
        assert_close(points.full_tensor(), take_steps_from_start("RiemannianAdam", manifold, [0]))


def test_a_dtensor_of_unknown_manifold_is_refused_until_it_is_given_one():
    in_processes(1, with_a_table_distributed_by_hand)


def test_a_parameter_that_torch_swaps_in_place_keeps_its_manifold():
    model = Table(table("lorentz"))
    optimizer = optimizer_of("RiemannianAdam", model.parameters(), "", stabilize=2)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict({"points": table("lorentz").detach()})
        assert not hasattr(model.points, "manifold")
        train(model, optimizer, range(2))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_close(model.points.data, take_steps_from_start("RiemannianAdam", "lorentz", range(2)))


class WithLearnedCurvatures(torch.nn.Module):
    """One row, so that the second process holds no point and no curvature."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.ball = kind(torch.tensor([0.8]), learnable=True)
        manifold = geoopt.ProductManifold((self.ball, 3), (geoopt.Euclidean(1), 2))
        self.points = geoopt.ManifoldParameter(0.2 * randn(1, WIDTH), manifold)
        self.bias = geoopt.ManifoldParameter(0.1 * randn(1, WIDTH), self.ball)
        self.layer = nn.PoincareLinear(WIDTH, 2, curvature=torch.nn.Parameter(-torch.ones(1)))

    def forward(self, x):
        moved = ops.mobius_add(0.2 * x, self.points, self.ball.k)
        return self.layer(self.ball.mobius_add(moved, self.bias)).sum()


def with_learned_curvatures():
    for kind in geoopt.PoincareBall, geoopt.PoincareBallExact:
        models = sharded(WithLearnedCurvatures(kind)), WithLearnedCurvatures(kind)
        for model in models:
            train(model, optim.RiemannianAdam(model.parameters(), 0.02, stabilize=2), range(3))
        assert_close([p.full_tensor() for p in models[0].parameters()], [*models[1].parameters()])


@pytest.mark.slow
def test_learned_curvatures_are_sharded_too():
    in_processes(2, with_learned_curvatures)


def with_hypll():
    from hypll.manifolds.poincare_ball import Curvature, PoincareBall
    from hypll.tensors import ManifoldParameter

    from fmgnn_fast import hypll

    model = Table(ManifoldParameter(0.1 * randn(2, 3), PoincareBall(Curvature(1.0)), -1))
    with pytest.raises(TypeError, match="on a ManifoldParameter"):
        sharded(model)
    distributed(model)(randn(2, 3)).backward()
    for kind in hypll.optim.RiemannianAdam, hypll.optim.RiemannianSGD, optim.RiemannianAdam:
        with pytest.raises(TypeError, match="so it cannot be sharded"):
            kind(model.parameters(), lr=0.1).step()


def test_a_sharded_parameter_of_hypll_is_refused():
    pytest.importorskip("hypll")
    in_processes(1, with_hypll)


def with_models_from_before_the_import():
    built, lost = Table(table("lorentz")), sharded(Table(table("lorentz")))
    manifold = built.points.manifold
    for model in built, lost:
        del model._manifolds_of_parameters
    importlib.reload(_replaced_parameters)

    optim.RiemannianAdam(sharded(built).parameters()).step()
    assert built.points.manifold is manifold
    optimizer = optim.RiemannianAdam(lost.parameters())
    with pytest.raises(RuntimeError, match="before fmgnn_fast was imported"):
        optimizer.step()
    lost.points.manifold = manifold
    optimizer.step()


def test_models_from_before_the_import():
    in_processes(1, with_models_from_before_the_import)
