"""The `triton` back end on the stand-in: its host code runs, and `cpu` computes the results."""

from types import SimpleNamespace

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

from fmgnn_fast import backends
from fmgnn_fast.backends.kernel import Kernel

from . import graphs
from .counts import note
from .memory import across, overwrite, tensors_in


def install():
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = _search_and_launch

    from fmgnn_fast.backends import triton as backend

    backend._card_reason = lambda index: None  # its probe would want a kernel's result
    backend.KERNELS.update({name: _Shadowed(name, k) for name, k in backend.KERNELS.items()})


def _search_and_launch(function, *args, grid, warmup, **named):
    note("cache_misses", function.__name__)
    compiled = _Compiled(function, _specialization(function, args, named))
    compiled.launch(args, named)
    return compiled


def _specialization(function, args, named):
    """What Triton itself would compile the kernel for."""
    bind = function.device_caches[0][-1]
    return bind(*args, **named)[1]


class _Compiled:
    def __init__(self, function, specialization):
        self._function, self._specialization = function, specialization

    def __getitem__(self, grid):
        return lambda *args: self.launch(args, {})

    def launch(self, args, named):
        from fmgnn_fast.kernels.language import static

        name = self._function.__name__
        if not named:
            asked = _specialization(self._function, map(static, args), {})
            assert asked == self._specialization, f"{name} was compiled for other arguments"
        if any(x.is_cpu and x.data_ptr() for x in tensors_in((args, named))):
            raise ValueError(f"an argument of {name} cannot be accessed from Triton (cpu tensor?)")
        note("triton_launches", name)
        if graphs.capturing:
            graphs.capturing.use((args, named))


class _Shadowed(Kernel):
    def __init__(self, name, kernel):
        super().__init__(kernel.forward, kernel.backward)
        self._name, self._kernel = name, kernel

    def prepare(self, values, needs=None):
        launch, on_cpu = self._kernel.prepare(values, needs), backends.kernel("cpu", self._name)

        def run(values):
            results = launch([*values])
            given, targets = tree_map_only(Tensor, across, ([*values], results))

            def work():
                with torch.no_grad():
                    found = on_cpu.prepare(given, needs)([*given])
                    for target, x in zip(tree_leaves(targets), tree_leaves(found), strict=True):
                        if target is not None:
                            assert (target.shape, target.dtype) == (x.shape, x.dtype), self._name
                            overwrite(target, x)

            graphs.issue(work, (values, results))
            return results

        return run
