"""A script that hides torch's private names from the library, and checks that no result changes.

A first process hides none, and saves the results of the reference in the file that is the script's
argument. Then each name is hidden in a process of its own, and last all at once.
"""

import multiprocessing
import pkgutil
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import torch._dynamo  # loaded once, for all the processes
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

SOURCE = Path(find_spec("fmgnn_fast").origin).with_name("_torch_internals.py").read_text()
NAMES = [
    *re.findall(r'_find\("(.*?)"', SOURCE),
    "torch.nn.modules.module:_global_forward_hooks",
]


def hide(names):
    resolve = pkgutil.resolve_name

    def resolve_others(name):
        if name in names:
            raise AttributeError(name)
        return resolve(name)

    pkgutil.resolve_name = resolve_others


def derivatives(f, x, t):
    """The result, and each way to differentiate, batch or record it."""
    leaf = x.clone().requires_grad_()
    out = f(leaf)
    (first,) = torch.autograd.grad(out, leaf, t, create_graph=True)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent
    return {
        "result": f(x),
        "backward": torch.autograd.grad(out, leaf, t, retain_graph=True),
        "batched": torch.autograd.grad(out, leaf, t[None], True, is_grads_batched=True),
        "second": torch.autograd.grad(first.square().sum(), leaf),
        "forward mode": tangent,
        "jvp": torch.func.jvp(f, (x,), (t,)),
        "grad": torch.func.grad(lambda x: f(x).square().sum())(x),
        "vmap": torch.func.vmap(f)(torch.stack([x, t])),
        "make_fx": make_fx(f)(x)(t),
        "jit.trace": torch.jit.trace(f, x)(t),
    }


def check_ops(names, saved):
    from fmgnn_fast import lorentz, ops, use_backend

    def f(x):
        return ops.expmap0(lorentz.attention(x[None], x[None], x[None], -1.0)[0], -1.0)

    x, t = (0.3 * torch.randn(5, 3, dtype=torch.float64) for _ in range(2))
    if not names:
        with use_backend("reference"):
            torch.save(derivatives(f, x, t), saved)
    expected = torch.load(saved)
    with use_backend("cpu"):
        assert_close(derivatives(f, x, t), expected)
        assert "Expmap0" in f(x.clone().requires_grad_()).grad_fn.name()  # the kernel still runs
        with torch._subclasses.FakeTensorMode() as mode:
            assert ops.expmap0(mode.from_tensor(x), torch.tensor(-1.0)).shape == x.shape
        with torch.profiler.profile() as profile:
            f(x)
        assert "fmgnn_fast::expmap0" in {event.name for event in profile.events()}
        if names == NAMES:
            leaf = x.clone().requires_grad_()
            out = torch.compile(f, fullgraph=True, backend="aot_eager")(leaf)
            assert_close(out, expected["result"])
            assert_close(torch.autograd.grad(out, leaf, t), expected["backward"])
            jvp = torch.compile(lambda x: torch.func.jvp(f, (x,), (t,)), backend="aot_eager")
            assert_close(jvp(x), expected["jvp"])


def check_modules():
    from fmgnn_fast import _replaced_parameters, _torch_internals

    module = torch.nn.Linear(2, 2)
    module.register_forward_hook(lambda *_: None)
    assert _torch_internals.has_hooks(module)

    point = torch.nn.Parameter(torch.zeros(2))
    point.manifold = "a manifold"
    module.bias = point
    module.load_state_dict(module.state_dict(), assign=True)
    _replaced_parameters.restore_manifolds()
    assert module.bias.manifold == "a manifold"

    norm = _torch_internals.AnyBatchNorm(0, affine=False, track_running_stats=False)
    assert isinstance(norm, torch.nn.modules.batchnorm._BatchNorm)
    with torch.autocast("cpu"):
        with _torch_internals.no_autocast():
            assert module(torch.ones(2)).dtype == torch.float32
        assert module(torch.ones(2)).dtype == torch.bfloat16


def check_precision():
    from fmgnn_fast.ops._precision import matmuls_may_round

    assert not matmuls_may_round()
    torch.set_float32_matmul_precision("high")
    assert matmuls_may_round()


def check_step():
    from fmgnn_fast.optim import RiemannianSGD

    x = torch.nn.Parameter(torch.zeros(1, 2))
    x.grad = torch.ones(1, 2)
    optimizer = RiemannianSGD([x], lr=0.5)
    optimizer.step()
    assert_close(x.detach(), torch.full((1, 2), -0.5))
    try:
        make_fx(lambda: optimizer.step())()
    except RuntimeError as error:
        assert "cannot be traced" in str(error)  # noqa: PT017
    else:
        raise AssertionError("a step was traced")


def check(names, saved):
    hide(names)
    torch.manual_seed(0)
    check_ops(names, saved)
    check_modules()
    check_step()
    check_precision()


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    # torch loads more of itself on first use, which each process would otherwise do again.
    derivatives(torch.sin, *torch.ones(2, 3))
    for names in [[], *([name] for name in NAMES), NAMES]:
        process = multiprocessing.get_context("fork").Process(
            target=check, args=(names, sys.argv[1])
        )
        process.start()
        process.join()
        print("FAILED" if process.exitcode else "passed", *names, flush=True)
