"""Dropout from a counter: its statistics, its seeds, and its fusion into the layers."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fmgnn_fast import use_backend
from fmgnn_fast.backends.reference.dropout import kept
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.nn import FMGNN, FMGNNConv
from fmgnn_fast.ops._dropout import dropout
from fmgnn_fast.ops._linear import linear

NODES, WIDTH = 40, 13


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH), torch.randint(NODES, (2, 120))


@pytest.fixture
def model(inputs):
    return FMGNN(WIDTH, 20, 3, 4, coreset_size=5, dropout=0.4)


def seeded_results(function, parameters, seed=1):
    torch.manual_seed(seed)
    value = function()
    return value, *torch.autograd.grad(value.square().sum(), list(parameters))


def correlation(a, b):
    return float(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).float())[0, 1])


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_entries_are_dropped_at_the_rate_and_independently(rate):
    torch.manual_seed(0)
    out, other = (dropout(torch.ones(4096, 256), rate) for _ in range(2))
    assert_close(out.unique(), torch.tensor([0, 1 / (1 - rate)]))
    mask, deviation = out > 0, (rate * (1 - rate)) ** 0.5
    assert abs(mask.float().mean() - (1 - rate)) < 5 * deviation / 1024
    assert (mask.float().mean(0) - (1 - rate)).abs().max() < 6 * deviation / 64
    for pair in (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1]), (mask, other > 0):
        assert abs(correlation(*pair)) < 5 / 1024


def test_near_seeds_and_positions_past_32_bits_give_other_masks():
    positions, seed = torch.arange(2**18), torch.tensor([5, 9])
    mask = kept(seed, positions, 0.5)
    others = [kept(seed + torch.tensor(step), positions, 0.5) for step in ([1, 0], [0, 1])]
    for other in *others, kept(seed, positions + 2**32, 0.5):
        assert abs(correlation(mask, other)) < 5 / 512


def test_the_ends_of_the_range_and_nan_are_as_in_torch(cell):
    x = torch.tensor([1.0, torch.nan, -3.0], device=cell.device)
    for rate in 0, 1:
        assert_close(dropout(x, rate), torch.nn.functional.dropout(x, rate), equal_nan=True)
    for rate in -0.1, 1.5, torch.nan:
        with pytest.raises(ValueError, match="rate must be from 0 to 1"):
            dropout(x, rate)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (19, 3, 13), (700, 3, 64), (33, 100)])
def test_the_fused_product_equals_the_reference(cell, shape, relu):
    x, weight = (torch.randn(size).requires_grad_() for size in (shape, (7, shape[-1])))

    def results():
        values = seeded_results(lambda: linear(x, weight, relu, 0.3), (x, weight))
        return dict(zip(("value", "x", "weight"), values, strict=True))

    found = results()
    assert any("DropoutLinear" in name for name in node_names(found["value"].grad_fn))
    with use_backend("reference"):
        assert max(parity.errors(found, results()).values()) < parity.VALUE_TOLERANCE


def node_names(node):
    return [node.name(), *(one.name() for one, _ in node.next_functions if one)]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_seed_fixes_the_masks_whether_they_are_fused_or_not(model, inputs, sparse):
    x, edges = inputs

    def results(seed=1):
        given = x.to_sparse_csr() if sparse else x
        return seeded_results(lambda: model(given, edges), model.parameters(), seed)

    fused = results()
    assert_close(results(), fused, rtol=0, atol=0)
    assert not torch.allclose(results(seed=2)[0], fused[0])
    for conv in model.convs:
        conv.register_forward_hook(lambda *_: None)
    assert_close(results(), fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_masks_again(model, inputs, reentrant):
    x, edges = inputs[0].requires_grad_(), inputs[1]
    _, expected = seeded_results(lambda: model(x, edges), [x])
    torch.manual_seed(1)
    checkpoint(model, x, edges, use_reentrant=reentrant).square().sum().backward()
    assert_close(x.grad, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_backward_uses_the_mask_of_forward_and_each_call_has_its_own(compiler):
    def step(x):
        return linear(x, torch.eye(WIDTH), rate=0.5) + dropout(x, 0.25)

    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    x = torch.ones(NODES, WIDTH, requires_grad=True)
    first, second = compiled(x), compiled(x)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(first, second)


def test_dropout_adds_nothing_but_seeds_to_what_backward_keeps(model, inputs):
    def kept_bytes():
        storages = {}

        def keep(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            model(*inputs)
        return sum(storages.values())

    with_dropout = kept_bytes()
    model.eval()
    assert 0 < with_dropout - kept_bytes() <= 16 * model.num_layers


def test_a_layer_drops_its_input_only_in_training(inputs):
    conv = FMGNNConv(WIDTH, 5)
    plain = conv(*inputs)
    assert not torch.allclose(conv(*inputs, dropout_first=0.5), plain)
    assert_close(conv.eval()(*inputs, dropout_first=0.5), plain)
    with pytest.raises(ValueError, match="dropout_first must be from 0 to 1"):
        conv(*inputs, dropout_first=2)
