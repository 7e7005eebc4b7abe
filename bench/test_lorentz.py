"""`fmgnn_fast.lorentz` against plain PyTorch, eager and compiled, forward and backward."""

from functools import cache, partial

import pytest
import torch
from harness import lorentz_baselines
from harness.comparison import (
    Comparison,
    Contender,
    copies,
    faster,
    memory_under,
    on_backends,
    time_within,
)

from fmgnn_fast import lorentz
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.op_table import TABLE

ROW_OPS = [op.formula.split(".")[1] for op in TABLE.values() if op.api == "lorentz" and op.formula]


@cache
def parity_check(name, plan, width):
    def check():
        case = parity.build(f"lorentz_space_{name}", rows=5 if plan.tiny else 150, width=width)
        case = case.rounded(torch.float32)
        errors = parity.errors(parity.evaluate(case.on(plan.device)), parity.expect(case))
        assert errors.pop("value") <= parity.VALUE_TOLERANCE
        assert max(errors.values()) <= parity.GRADIENT_TOLERANCE

    return check


def points(plan, rows, width, norm):
    return torch.empty(rows, width, device=plan.device).uniform_(-1, 1) * norm * (3 / width) ** 0.5


def comparison(plan, name, about, leaves, constants, rivals, targets):
    """Every tensor of `leaves` gets a gradient."""
    leaves = [x.requires_grad_() for x in leaves]
    with torch.no_grad():
        incoming = torch.randn_like(getattr(lorentz, name)(*leaves, *constants))

    def both_passes(function):
        forward = partial(function, *leaves, *constants)
        return lambda: (out := forward(), *torch.autograd.grad(out, leaves, incoming))

    def plain(wrap=lambda function: function):
        return both_passes(wrap(getattr(lorentz_baselines, name)))

    # A rehearsal traces the baseline, and spares itself the code generation.
    backend = "eager" if plan.tiny else "inductor"
    compiler = partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)
    # Forward reads the inputs and writes the result. Backward reads both, and writes gradients.
    moved = 3 * sum(x.nbytes for x in leaves) + 2 * incoming.nbytes
    others = [
        *copies(moved, plan.device)[:1],
        Contender("compiled", "compiled", partial(plain, compiler)),
        Contender("eager", "eager", plain),
    ]
    ours = partial(both_passes, getattr(lorentz, name))
    contenders = on_backends(plan.backends(f"lorentz_space_{name}"), ours)
    contenders += [other for other in others if other.name in rivals]
    targets = [target for target in targets if target.rival in (None, *rivals)]
    check = parity_check(name, plan, leaves[0].shape[1])
    about = f"`lorentz.{name}` forward and backward, float32, {about}"
    return Comparison(about, check, contenders, [*leaves, incoming], targets)


@pytest.mark.parametrize("name", ROW_OPS)
def test_lorentz_row_op(compare, plan, name):
    torch.manual_seed(0)
    rows, width = plan.pick(tiny=12, cpu=200_000, gpu=2_000_000), plan.variants[0].width
    count = len(TABLE[f"lorentz_space_{name}"].vectors)
    leaves = [points(plan, rows, width, 0.5 if name == "from_ball" else 1.0) for _ in range(count)]
    # Compiling takes longer than timing, so all ops but one wait until `--contenders` asks.
    rivals = ["copy", "compiled"] if name == "dist" else ["copy", *plan.contenders]
    targets = [time_within(1.5, "copy"), time_within(1, "compiled")]
    compare(comparison(plan, name, f"N = {rows:,}, d = {width}", leaves, [-1.0], rivals, targets))


def test_lorentz_cdist(compare, plan):
    torch.manual_seed(0)
    rows, columns = plan.pick(tiny=(12, 5), cpu=(20_000, 128), gpu=(2_000_000, 100))
    width = plan.variants[0].width
    leaves = [points(plan, count, width, 1.0) for count in (rows, columns)]
    about = f"N = {rows:,}, K = {columns}, d = {width}"
    compare(comparison(plan, "cdist", about, leaves, [-1.0], ["eager"], []))


@pytest.mark.parametrize("batch", [256, 2048])
def test_contrastive_loss(compare, plan, batch):
    """With a trained curvature and scale, and matches a little closer than other pairs."""
    torch.manual_seed(0)
    batch, width = (batch // 128, 8) if plan.tiny else (batch * (16 if plan.large else 1), 512)
    x = points(plan, batch, width, 1.0)
    leaves = [x, 0.3 * x + points(plan, batch, width, 1.0), x.new_tensor(-1), x.new_tensor(14)]
    rivals = [] if plan.large else ["eager", "compiled"]
    targets = [faster(1.5, "eager"), faster(1.5, "compiled"), *[memory_under(1)] * plan.large]
    about = f"batch {batch:,}, d = {width}"
    compare(comparison(plan, "contrastive_loss", about, leaves, [], rivals, targets))
