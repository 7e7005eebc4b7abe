"""Which back end runs, and what importing the ops loads."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from judge import every_op

from fmgnn_fast import backend_for, backends, ops, use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.op_table import TABLE

X = torch.full((2, 3), 0.1)


@pytest.fixture(autouse=True)
def no_variable(monkeypatch):
    monkeypatch.delenv("FMGNN_BACKEND", raising=False)


@pytest.fixture
def launched(monkeypatch):
    """The (back end, op) of each kernel that is looked up to run."""
    calls, kernel = [], backends.kernel
    monkeypatch.setattr(backends, "kernel", lambda *names: calls.append(names) or kernel(*names))
    return calls


def test_the_default_follows_the_device():
    assert backend_for(X) == backend_for(X, "cdist") == "cpu"
    assert backend_for(X.to("meta")) == "reference"


def test_the_context_beats_the_variable_and_nests(monkeypatch):
    monkeypatch.setenv("FMGNN_BACKEND", "reference")
    with use_backend("cpu"):
        with use_backend("reference"):
            assert backend_for(X) == "reference"
        assert backend_for(X) == "cpu"
    assert backend_for(X) == "reference"


def test_the_context_ends_with_an_error():
    with pytest.raises(TypeError), use_backend("reference"):
        ops.expmap0(X, None)
    assert backend_for(X) == "cpu"


def test_the_context_holds_for_one_thread():
    with use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backend_for, X).result() == "cpu"


def test_unknown_names(monkeypatch):
    with (
        pytest.raises(ValueError, match=r"'tpu'.* reference, cpu, triton, cuda"),
        use_backend("tpu"),
    ):
        pass
    with pytest.raises(ValueError, match=r"^op must be one of .*expmap0"):
        backend_for(X, "exp")
    monkeypatch.setenv("FMGNN_BACKEND", "tpu")
    with pytest.raises(ValueError, match="'tpu': FMGNN_BACKEND must be one of"):
        ops.expmap0(X, -1.0)


@pytest.mark.parametrize(("name", "device"), [("cuda", "cpu"), ("cpu", "meta"), ("triton", "meta")])
def test_a_named_back_end_that_cannot_run_raises(name, device):
    with (
        use_backend(name),
        pytest.raises(RuntimeError, match=f"'{name}' cannot run on {device}: ."),
    ):
        ops.expmap0(X.to(device), -1.0)


@pytest.fixture
def on_a_card(monkeypatch):
    """Stands for a tensor on an A100, as far as the choice of back end looks."""
    pytest.importorskip("triton", reason="Triton has no wheel for this platform")
    from fmgnn_fast.backends import triton

    monkeypatch.setattr(triton, "INTERPRETED", False)
    monkeypatch.setattr(triton, "probe", lambda index: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    caches = triton._card_reason, backends._warn_once, backends._load, backends._remembered_default
    for cache in caches:
        cache.cache_clear()
    yield mock.Mock(torch.Tensor, device=torch.device("cuda", 0))
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("target", "fault", "reason"),
    [
        ("torch.cuda.get_device_capability", lambda index: (7, 5), "this card has 7.5"),
        ("fmgnn_fast.backends.triton.probe", OSError("no C compiler"), "no C compiler"),
        ("importlib.import_module", ModuleNotFoundError("no triton"), "needs Triton 3.6"),
        ("importlib.import_module", AttributeError("an old triton"), "needs Triton 3.6"),
    ],
)
def test_a_card_that_triton_cannot_serve_gets_the_reference(on_a_card, target, fault, reason):
    with mock.patch(target, side_effect=fault), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {backend_for(on_a_card, op) for op in (None, *TABLE)} == {"reference"}
        with use_backend("triton"), pytest.raises(RuntimeError, match=reason):
            backend_for(on_a_card)
    assert [reason in str(warning.message) for warning in caught] == [True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("reason", "chosen"), [(None, "cuda"), ("it was not built", "triton")])
def test_each_op_has_its_own_default_on_a_gpu(on_a_card, monkeypatch, reason, chosen):
    monkeypatch.setattr("fmgnn_fast.backends.cuda.unavailable_reason", lambda device: reason)
    monkeypatch.setattr(backends, "GPU_DEFAULTS", {"cdist": "cuda", "dist": "triton"})
    found = [backend_for(on_a_card, op) for op in ("cdist", "dist", "aggregate", None)]
    assert found == [chosen, "triton", "triton", "triton"]


def test_a_default_names_a_back_end_that_has_the_op():
    assert all(name in TABLE[op].backends for op, name in backends.GPU_DEFAULTS.items())


@every_op
def test_both_passes_run_on_the_named_back_end(cell, op, launched):
    case = parity.build(op, rows=2).on(cell.device)
    case.first.requires_grad_()
    assert backend_for(case.first, op) == cell.backend
    value = case.call()
    with use_backend("cpu" if cell.backend == "reference" else "reference"):
        value.sum().backward()
    assert launched == ([] if cell.backend == "reference" else [(cell.backend, op)] * 2)


def test_the_ops_load_no_heavy_library():
    program = (
        "import sys, torch, fmgnn_fast.ops\n"
        "x = torch.ones(2, requires_grad=True)\n"
        "fmgnn_fast.ops.expmap0(x, -1.0).sum().backward()\n"
        "slow = {'torch_geometric', 'sklearn', 'triton', 'geoopt', 'torch.distributed.tensor'}\n"
        "print(*sorted(slow & set(sys.modules)))"
    )
    run = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout.split()) == (0, []), run.stderr
