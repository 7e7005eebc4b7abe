"""Trains through the Triton kernels as compiled and through `cpu`, and compares every step.

    python tests/train_compiled.py train --dataset Cora --root data --epochs 3
    python tests/train_compiled.py embed --edges mammals.tsv --preserve hierarchy --epochs 1

The arguments are those of `fmgnn-fast`, whose command may be left out if it is `train`. No GPU is
used: tests/ptx runs the kernels.
"""

import sys
from typing import NamedTuple
from unittest import mock

import ptx
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fmgnn_fast import use_backend
from fmgnn_fast.app.embed.subtrees import Subtrees
from fmgnn_fast.diagnostics import parity


class Step(NamedTuple):
    loss: float
    gradients: dict[str, torch.Tensor]  # by the parameter's place in the optimizer


class Comparison(NamedTuple):
    cpu_loss: float
    compiled_loss: float
    gradient_error: float  # of the worst parameter, relative to its gradient's largest entry

    @property
    def agrees(self):
        return (
            abs(self.compiled_loss / self.cpu_loss - 1) <= parity.VALUE_TOLERANCE
            and self.gradient_error <= parity.GRADIENT_TOLERANCE
        )


def steps_of(train, backend):
    """Call `train()`, and note what each step of its optimizer starts from."""
    steps, losses = [], []

    def noting_the_loss(owner, place):
        backward = owner.backward

        def noting(*args, **kwargs):
            losses.append(args[place].item())
            return backward(*args, **kwargs)

        return mock.patch.object(owner, "backward", noting)

    def note(optimizer, args, kwargs):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = {
            str(i): p.grad.double().clone() for i, p in enumerate(parameters) if p.grad is not None
        }
        steps.append(Step(losses[-1], gradients))

    with (
        noting_the_loss(torch.autograd, 0),
        noting_the_loss(Subtrees, 1),  # a hierarchy's points find their gradients themselves
        register_optimizer_step_pre_hook(note),
        use_backend(backend),
    ):
        train()
    return steps


def compare(train, *, assemble=False):
    """A `Comparison` for each step of two separate runs, and the executor's reports."""
    expected = steps_of(train, "cpu")
    with ptx.executed(assemble=assemble) as reports:
        found = steps_of(train, "triton")
    comparisons = [
        Comparison(cpu.loss, ours.loss, max(parity.errors(ours.gradients, cpu.gradients).values()))
        for cpu, ours in zip(expected, found, strict=True)
    ]
    return comparisons, reports


def main(arguments):
    import triton

    from fmgnn_fast.app.cli import app

    named = arguments[:1] in (["train"], ["embed"])
    command = [*([] if named else ["train"]), *arguments, "--device", "cpu"]
    comparisons, reports = compare(lambda: app(command, standalone_mode=False), assemble=True)
    print(f"\nTriton {triton.__version__}, sm_90 PTX on the executor: {len(reports)} launches")
    print("step  loss on cpu  loss compiled  worst gradient error")
    for step, (cpu_loss, compiled_loss, error) in enumerate(comparisons, 1):
        print(f"{step:4}  {cpu_loss:#11.8g}  {compiled_loss:#13.8g}  {error:20.1e}")
    agree = bool(comparisons) and all(comparison.agrees for comparison in comparisons)
    print("The two runs agree." if agree else "The two runs DO NOT agree.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
