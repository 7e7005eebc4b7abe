"""The baselines' fastest matmul gives torch's results, by every library, and leaves no trace."""

import time

import pytest
import torch
import torch.nn.functional as F

from fmgnn_fast.diagnostics import matmul

LIBRARIES = [matmul.OWN, "oneDNN", "oneDNN's convolution", "OpenBLAS"]


@pytest.fixture(params=LIBRARIES)
def winner(request, monkeypatch):
    """This library wins each race that it enters, on three threads."""
    if "oneDNN" in request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matmul, "_winners", {})
    monkeypatch.setattr(matmul, "_race", lambda calls: {n: n != request.param for n in calls})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    return request.param


def test_each_library_gives_both_passes(winner):
    x, weight, bias = (torch.randn(s, requires_grad=True) for s in ([301, 70], [33, 70], [33]))
    incoming = torch.randn(301, 33)

    def results():
        out = F.linear(x, weight, bias)
        with torch.no_grad():
            wide = torch.mm(weight, x.T, out=torch.empty(33, 301))
            scaled = torch.addmm(bias, x, weight.T, alpha=-2)
            added = torch.addmm(own := incoming.clone(), x, weight.T, out=own)
            halved = torch.addmm(bias, x, weight.T, beta=0.5)
        gradients = torch.autograd.grad(out, [x, weight, bias], incoming)
        return out, wide, scaled, added, halved, *gradients

    with matmul.fastest_matmul() as used:
        found = results()
    assert winner in used
    torch.testing.assert_close(found, results(), rtol=1e-4, atol=1e-4)


def test_the_slowest_library_loses(monkeypatch):
    def slow(a, b):
        time.sleep(0.06)
        return a.new_zeros(len(a), b.shape[1])

    monkeypatch.setattr(matmul, "_winners", {})
    monkeypatch.setattr(matmul, "_other_products", lambda a, b: {"slow": slow})
    with matmul.fastest_matmul() as used:
        assert torch.ones(64, 64).mm(torch.ones(64, 64)).unique() == 64
    assert used == {matmul.OWN}


def test_torch_is_itself_again_after_an_error():
    x = torch.ones(128, 64)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), matmul.fastest_matmul() as used:
        x @ x
    used.clear()
    x @ x.T
    assert not used
