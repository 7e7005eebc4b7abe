"""The launch cache tells two calls apart exactly when Triton would compile two kernels."""

import itertools

import pytest
import torch

NUMBERS = [0, 1, 2, 3, 16, 48, -1, -16, 2**31 - 1, 2**31, 2**31 + 1, -(2**31) - 1, 2**63, 2**63 + 1]
VALUES = [*NUMBERS, 0.5, 1.0, True, False, None]


@pytest.mark.compiled
@pytest.mark.parametrize("place", range(3), ids=["specialized", "free", "constant"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.pairwise
def test_its_key_is_what_triton_specializes_on(place, nested):
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    from fmgnn_fast.kernels import launch

    @triton.jit(do_not_specialize=["free"])
    def kernel(specialized, free, CONSTANT: tl.constexpr):
        pass

    backend = make_backend(GPUTarget("cuda", 90, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    floats, roles = torch.zeros(9), launch._roles(kernel, 2, ("CONSTANT",))
    tensors = [] if place == 2 else [floats, floats[4:], floats[1:], floats.half()]
    keys = []
    for value in (*VALUES, *tensors):
        args = tuple((((value,) if nested else value) if i == place else 7) for i in range(3))
        keys.append((value, launch._specialized_on(args, roles), str(bind(*args)[1])))
    for (a, our_a, their_a), (b, our_b, their_b) in itertools.combinations(keys, 2):
        # A tensor's alignment is noted even where Triton ignores it, which costs one search.
        if our_a == our_b or not torch.is_tensor(a):
            assert (our_a == our_b) == (their_a == their_b), (a, b)
