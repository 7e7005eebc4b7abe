"""Runs ops through the real launchers, but compiles each launch for a GPU and does not run it.

`python triton_ahead_of_time.py TARGET CALLS` takes the calls as JSON, and prints what each one's
launches became. It needs a process of its own, without TRITON_INTERPRET.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fmgnn_fast import use_backend
from fmgnn_fast.diagnostics import parity

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def compile_call(op, width, dtype, rows=700, columns=100, shared=False, constants=()):
    """Forward and backward. `constants` names arguments that need no gradient."""
    case = parity.build(op, rows=rows, width=width, columns=columns).rounded(getattr(torch, dtype))
    if shared:
        case = case.replace(v=case.first[:, :1], bias=None)
    leaves = {n: x.requires_grad_() for n, x in case.floats.items() if n not in constants}
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernels.append(run(self, *args, warmup=True, **options))

    with mock.patch.object(JITFunction, "run", compile_only), use_backend("triton"):
        value = case.replace(**leaves).call()
        value.backward(torch.ones_like(value))
    return [describe(kernel) for kernel in kernels]


@functools.cache
def describe(kernel):
    facts = {"name": kernel.name, "hash": kernel.hash, "shared": kernel.metadata.shared}
    assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    facts["instructions"] = sorted(set(re.findall(r"^\s+(?:@\S+ )?([a-z][\w.:]+)", assembly, re.M)))
    # Only the scalar stage takes square roots: as written, and as one thread runs them.
    facts["roots"] = [kernel.asm["ttgir"].count("math.sqrt"), assembly.count("sqrt.")]
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            usage = subprocess.check_output(command, text=True)
        facts["spilled"] = int(re.search(r"STACK:(\d+)", usage)[1])
    return facts


def main(target, calls):
    driver = mock.Mock()
    driver.get_current_target.return_value = TARGETS[target]
    driver.get_current_device.return_value = 0
    triton.runtime.driver.set_active(driver)
    with mock.patch("fmgnn_fast.backends.triton.unavailable_reason", return_value=None):
        json.dump([compile_call(**call) for call in json.loads(calls)], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
