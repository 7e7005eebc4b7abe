"""Ops on DTensors give one process's results and gradients, for every op of the table."""

import itertools
from functools import partial

import pytest
import torch
from processes import in_processes
from shards import answers, assert_as_in_one_process, mesh_of, spread, whole
from torch.testing import assert_close

import fmgnn_fast
from fmgnn_fast import Graph, lorentz, ops, use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.op_table import EVERY_OP, SEARCHES, TABLE

dtensor = pytest.importorskip("torch.distributed.tensor")
ROWS, REPLICATED, PENDING = [dtensor.Shard(0)], [dtensor.Replicate()], [dtensor.Partial()]

RANDOM = ("dropout", "dropout_linear")
COMPARED = [op for op in (*TABLE, *SEARCHES) if op not in RANDOM]
# In these a row of the result depends on other rows of the first argument.
GATHERING = {
    *("aggregate", "diffuse", "fuse_aggregate", "fuse_aggregate_mean"),
    *("pair_sqdist", "pair_logmap", "sampled_loss", "ranks", "lorentz_space_contrastive_loss"),
}


def call_of(op, **sizes):
    """An op's case of the parity suite, as a function of its tensors."""
    case = parity.build(op, **sizes)
    tensors = {name: x for name, x in case.arguments.items() if torch.is_tensor(x)}

    def call(*given):
        return case.replace(**dict(zip(tensors, given, strict=True))).call()

    return call, list(tensors.values())


def points(*shape):
    return 0.2 * torch.randn(shape, dtype=torch.float64)


def with_rows_sharded():
    mesh, communicating = mesh_of(), set()
    for op in COMPARED:
        call, inputs = call_of(op, rows=5, width=4, columns=7)
        placements = [ROWS if x.shape[:1] == inputs[0].shape[:1] else REPLICATED for x in inputs]
        of_result, collectives = assert_as_in_one_process(call, inputs, mesh, placements, name=op)
        if collectives:
            communicating.add(op)
        else:
            assert list(of_result) == ROWS, op
    return communicating


def test_sharded_rows_need_no_communication_in_either_pass():
    assert in_processes(2, with_rows_sharded) == [GATHERING] * 2


def with_each_dimension_sharded():
    mesh = mesh_of()
    for op in COMPARED:
        call, inputs = call_of(op, rows=4, width=4, columns=7)  # the last process has no row
        expected = answers(call, [spread(x, mesh, None) for x in inputs])
        for position, x in enumerate(inputs):
            if position and EVERY_OP[op].formula and x.shape == inputs[0].shape:
                continue  # a row op treats its vectors alike
            for placement in [*map(dtensor.Shard, range(x.dim()))] or REPLICATED:
                placements = [[placement] if i == position else None for i in range(len(inputs))]
                assert_as_in_one_process(call, inputs, mesh, placements, expected, name=op)


@pytest.mark.slow
def test_any_dimension_of_any_argument_may_be_sharded_among_plain_ones():
    in_processes(3, with_each_dimension_sharded)


def with_public_calls():
    from public_calls import OPS, as_leaves, example  # here, as it is slow to load

    mesh = mesh_of()
    for name in OPS:
        module, inputs = example(name, 5, 7, learn_curvature=False)
        inputs = as_leaves(inputs, torch.float64)
        sharded = [ROWS if x.dim() else REPLICATED for x in inputs]
        pending = [PENDING if x.is_floating_point() else None for x in inputs]
        for placements in sharded, pending:
            assert_as_in_one_process(module, inputs, mesh, placements, name=name)


@pytest.mark.slow
def test_every_public_function_takes_shards_and_pending_sums():
    in_processes(2, with_public_calls)


def calls_that_broadcast():
    from torch.nn.attention.bias import causal_lower_right

    by_head, pairs = -points(3, 1, 1).abs(), torch.tensor([[0, 5, 5, 3], [1, 2, 0, 0]])
    attended = [points(2, 3, 5, 4), points(3, 6, 4), points(1, 3, 6, 2), by_head]
    return [
        (ops.mobius_add, [points(3, 1, 4), points(5, 4), points(2, 1, 5, 1)]),
        (partial(ops.dist, k=-1.0), [points(1, 4), points(1, 4)]),
        (partial(ops.cdist, k=None), [points(3, 1, 5, 4), points(2, 3, 4)]),
        (partial(ops.midpoint, k=-1.0), [points(3, 5, 4), points(2, 1, 3, 5).abs()]),
        (partial(lorentz.centroid, k=-1.0), [points(3, 5, 4), points(5).abs()]),
        (lambda x, y: ops.knn(x, y, 2, exclude=pairs).distances, [points(2, 3, 4), points(4, 4)]),
        (partial(lorentz.contrastive_loss, k=-1.0), [points(5, 4), points(5, 4)]),
        (partial(lorentz.attention, is_causal=True), attended),
        (partial(lorentz.attention, attn_mask=causal_lower_right(5, 6)), attended),
        (partial(lorentz.attention, scale=by_head[:1]), [*[points(5, 4)] * 3, by_head[0, 0, 0]]),
    ]


def on_a_mesh_of_two_dimensions():
    mesh, Shard = mesh_of(2, 2), dtensor.Shard
    for number, (call, inputs) in enumerate(calls_that_broadcast()):
        expected = answers(call, [spread(x, mesh, None) for x in inputs])
        for first, second in itertools.pairwise([0, *range(inputs[0].dim() - 1)]):
            others = [[*REPLICATED, *ROWS] if x.dim() else None for x in inputs[1:]]
            placements = [[Shard(second), Shard(first)], *others]
            assert_as_in_one_process(call, inputs, mesh, placements, expected, name=number)


@pytest.mark.slow
def test_leading_dimensions_broadcast_on_a_mesh_of_two_dimensions():
    in_processes(4, on_a_mesh_of_two_dimensions)


def with_the_rest_of_torch():
    mesh, x, y, k = mesh_of(), points(5, 4), points(7, 4), torch.tensor(-0.7, dtype=torch.float64)
    for backend, others in itertools.product(["cpu", "reference"], [None, REPLICATED]):
        with use_backend(backend):
            assert_as_in_one_process(ops.cdist, [x, y, k], mesh, [ROWS, others, others], order=2)

    def through_a_graph(x, edges, weights):
        return ops.aggregate(x, Graph.from_edge_index(edges, 5, weights))

    graph, columns = [x, torch.randint(5, (2, 9)), points(9)], [dtensor.Shard(1)]
    assert_as_in_one_process(through_a_graph, graph, mesh, [columns, columns, ROWS])
    hyperboloid = fmgnn_fast.geoopt.Lorentz().double()
    on_it = [hyperboloid.projx(one) for one in (x, y)]
    assert_as_in_one_process(hyperboloid.cdist, on_it, mesh, [ROWS, ROWS])

    targets, rows = torch.arange(5), spread(x, mesh, ROWS)
    for reduction in "mean", "sum":
        loss, right = (ops.entity_loss(q, y, k, targets, reduction=reduction) for q in (rows, x))
        assert loss.item() == pytest.approx(right.item())
    trained = torch.nn.Parameter(spread(-k[None], mesh, ROWS))  # it has passed 0
    with torch.no_grad():
        assert_close(whole(lorentz.expmap0(rows, trained)), lorentz.expmap0(x, k))


@pytest.mark.slow
def test_second_derivatives_graphs_reductions_and_the_reference():
    pytest.importorskip("geoopt")
    in_processes(2, with_the_rest_of_torch)


def compiled():
    def distances(x, y, k):
        return ops.cdist(ops.expmap0(x, k), y, k)

    mesh, inputs = mesh_of(), [points(5, 4), points(7, 4), torch.tensor(-0.7, dtype=torch.float64)]
    expected = answers(distances, [spread(x, mesh, None) for x in inputs])
    call = torch.compile(distances, fullgraph=True, backend="aot_eager")
    assert_as_in_one_process(call, inputs, mesh, [ROWS, REPLICATED, None], expected)


@pytest.mark.slow
def test_calls_on_shards_compile_to_one_graph():
    in_processes(1, compiled)


def with_a_sparse_gradient():
    mesh, x = mesh_of(), points(40, 4)
    indices = torch.randint(40, (5,)), torch.randint(40, (5,)), torch.randint(40, (5, 2))
    found = []
    for of_x, of_indices in (None, None), (ROWS, ROWS), (ROWS, None), (None, ROWS):
        table, named = spread(x, mesh, of_x), [spread(one, mesh, of_indices) for one in indices]
        losses = ops.sampled_loss(table, *named, -1.0, sparse_grad=True)
        losses.sum().backward()
        assert table.grad.is_sparse
        found.append((whole(losses), table.grad.coalesce()))
    assert_close(found[1:], found[:1] * 3)


def test_a_sharded_table_gets_its_sparse_gradient_whole():
    in_processes(2, with_a_sparse_gradient)


def with_bad_input():
    mesh = mesh_of()
    x, longer = (spread(points(rows, 4), mesh, ROWS) for rows in (5, 6))
    elsewhere = spread(points(5, 4), mesh_of(1, 2), REPLICATED + ROWS)
    positive = spread(torch.ones(()), mesh, REPLICATED).detach()
    own = torch.tensor([[0], [1 + mesh.get_rank()]])
    refused = [
        (lambda: ops.pair_sqdist(x, own), "pairs must be the same in every process"),
        (lambda: ops.cdist(own.double().expand(2, 4), torch.nn.Parameter(x)), "x must be the same"),
        (lambda: ops.sampled_loss(x, *own, own[:1], -1.0, sparse_grad=True), "positives must be"),
        # The first process holds three rows of each.
        (lambda: ops.dist(x, longer), r"must have leading dimensions.*\[5, 4\] and \[6, 4\]"),
        (lambda: ops.dist(x, elsewhere), "y must be on the mesh of x"),
        (lambda: ops.knn(x, longer, 1, exclude=torch.tensor([[4], [6]])), r"exclude\[1\] must"),
        (lambda: lorentz.expmap0(x, positive), "k must be at most 0"),
        (lambda: lorentz.contrastive_loss(x, x, -1.0, group=mesh.get_group()), "must be None"),
        (lambda: lorentz.contrastive_loss(x, x, -1.0, reduction="sum"), "reduction must be one"),
        (lambda: lorentz.attention(x, x, x, -1.0, dropout_p=0.1), "no dropout on DTensors"),
    ]
    for op in RANDOM:
        call, (first, *others) = call_of(op)
        refused.append((partial(call, spread(first, mesh, ROWS), *others), "no dropout on"))
    for call, words in refused:
        with pytest.raises((ValueError, IndexError), match=words):
            call()


def test_bad_input_is_refused_in_every_process():
    in_processes(2, with_bad_input)
