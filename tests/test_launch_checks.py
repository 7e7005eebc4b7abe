"""Whatever reaches a kernel is checked where it is launched: every op, argument and pass.

These tests call `torch.ops.fmgnn_fast` directly, as an exported program does, so none of the checks
of the public functions protects them.
"""

import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fmgnn_fast import ops, use_backend
from fmgnn_fast.diagnostics import parity
from fmgnn_fast.nn import FermiDiracDecoder
from fmgnn_fast.op_table import TABLE
from fmgnn_fast.op_table.arguments import Choice, Floats, Indices, Number, Offsets
from fmgnn_fast.op_table.axes import LIMITS

pytestmark = pytest.mark.only("cpu", "triton", "cuda")
every_declared_op = pytest.mark.parametrize("op", TABLE)
each_pass = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
OPS_WITH_INDICES = [
    name for name, op in TABLE.items() if any(isinstance(a, Indices) for a in op.operands.values())
]


class LastCall(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fmgnn_fast":
            self.args = [a.detach() if torch.is_tensor(a) else a for a in args]
        return op(*args, **kwargs or {})


@functools.cache
def recorded(op):
    """The arguments of a right backward call by name, with `grad` and `needs`."""
    with use_backend("cpu"), LastCall() as call:
        parity.evaluate(parity.build(op, rows=5, width=3, columns=4).rounded(torch.float32))
    arguments = dict(zip(["grad", "needs", *TABLE[op].arguments], call.args[1:], strict=True))
    # A backward pass that needs only its first input's shape is given one number, never written.
    if not any((first := call.args[3]).stride()):
        arguments[next(iter(TABLE[op].arguments))] = torch.randn(first.shape)
    return arguments


def registered(op, backward):
    return getattr(getattr(torch.ops.fmgnn_fast, op + "_backward" * backward), TABLE[op].overload)


class Call:
    """A right call of one pass, which can be run with some of its arguments replaced."""

    def __init__(self, op, cell, backward):
        self.op, self.backward, self.backend = TABLE[op], backward, cell.backend
        self.arguments = {
            name: value.to(cell.device) if torch.is_tensor(value) else value
            for name, value in recorded(op).items()
            if backward or name in self.op.arguments
        }
        self.tensors = {n: x for n, x in self.arguments.items() if torch.is_tensor(x)}

    def __call__(self, backend=None, **replaced):
        function = registered(self.op.name, self.backward)
        return function(backend or self.backend, *(self.arguments | replaced).values())

    def axes(self, name):
        return self.op.result_axes if name == "grad" else self.op.operands[name].axes

    def is_tied(self, axis):
        """Whether something else in the call fixes the length of this axis."""
        axes = [other for name in self.tensors for other in self.axes(name)]
        names = [other.name for other in axes if not other.may_be_one]
        return axis.name is None or axis.may_be_one or names.count(axis.name) > 1


def on_small_storage(x, share):
    x = x.clone()
    x.untyped_storage().resize_(int(share * x.nbytes))
    return x


def spaced(x):
    """The same values at every second place, with ruin between them."""
    filler = torch.nan if x.is_floating_point() else 10**9
    return x.new_full((*x.shape, 2), filler)[..., 0].copy_(x)


def abuses(call, name):
    """Wrong values for one tensor, each with the error and the words that should refuse it."""
    x = call.tensors[name]
    for index, axis in enumerate(call.axes(name)):
        if call.is_tied(axis):
            yield x.narrow(index, 0, len(x.movedim(index, 0)) - 1), ValueError, "must have shape"
            yield torch.cat([x, x], index), ValueError, "must have shape"
    yield x[None], ValueError, f"^{name} must have shape"
    yield x.flatten()[0], ValueError, f"^{name} must have shape"
    yield x.to(torch.int16), TypeError, f"^{name} must have dtype"
    if name == "grad" or not isinstance(call.op.operands[name], Floats):
        other = torch.float16 if x.is_floating_point() else torch.float32
        yield x.to(other), TypeError, f"^{name} must have dtype"
    elif name != next(iter(call.op.arguments)):
        yield x.double(), TypeError, f"^{name} must have (the )?dtype"
    yield x.to("meta"), ValueError, "must be on the device"
    yield x.to_sparse(), TypeError, f"^{name} must be a dense tensor"
    for share in 0, 0.9:
        yield on_small_storage(x, share), RuntimeError, f"^{name} needs .* resized or freed"
    cut = spaced(x)
    cut.untyped_storage().resize_(x.nbytes - x.itemsize // 2)  # nearly enough, were it contiguous
    yield cut, RuntimeError, f"^{name} needs .* resized or freed"


@pytest.fixture
def call(op, cell, backward):
    return Call(op, cell, backward)


@every_declared_op
@each_pass
def test_a_wrong_tensor_is_refused(call):
    for name in call.tensors:
        for wrong, error, words in abuses(call, name):
            with pytest.raises(error, match=words):
                call(**{name: wrong})


@every_declared_op
@each_pass
def test_a_wrong_option_or_back_end_is_refused(call):
    for name, declared in call.op.arguments.items():
        if isinstance(declared, Choice):
            with pytest.raises(ValueError, match=f"^{name} must be one of .*got 'max'"):
                call(**{name: "max"})
        elif isinstance(declared, Number):
            for wrong in declared.least - 1, declared.most + 1:
                with pytest.raises(ValueError, match=f"^{name} must be from"):
                    call(**{name: wrong})
        elif name in call.tensors and not declared.optional:
            with pytest.raises((TypeError, RuntimeError), match=rf"\b{name}\b.*None"):
                call(**{name: None})
    for backend in {"reference", "native", "cpu", "triton", "cuda"} - set(call.op.backends):
        with pytest.raises(ValueError, match=r"^backend must be one with a kernel"):
            call(backend)


@every_declared_op
def test_wrong_needs_are_refused(cell, op):
    call = Call(op, cell, backward=True)
    needs = call.arguments["needs"]
    for wrong in [], needs[:-1], [*needs, False]:
        with pytest.raises(ValueError, match=r"^needs must have an entry for each"):
            call(needs=wrong)
    for position, name in enumerate(call.op.arguments):
        if not needs[position]:
            with pytest.raises(ValueError, match=f"^needs asks for .* {name}, which has none"):
                call(needs=[i == position for i in range(len(needs))])


@every_declared_op
@each_pass
@pytest.mark.slow
def test_strides_change_nothing(call):
    found = call(**{name: spaced(x) for name, x in call.tensors.items()})
    assert_close(found, call(), rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS_WITH_INDICES)
@each_pass
@pytest.mark.pairwise
def test_a_bad_index_is_refused_or_on_a_gpu_reads_nothing(call, cell):
    sizes = call.op.sizes_of([call.arguments[name] for name in call.op.arguments])
    for name, declared in call.op.operands.items():
        if not isinstance(declared, Indices) or (declared.backward_only and not call.backward):
            continue
        if name not in call.tensors:  # a graph's order, which test_locality.py spoils
            continue
        just_past = sizes[declared.into] + isinstance(declared, Offsets)
        for place in 0, 2, -1:
            for bad in -1, just_past, 10**9:
                index = call.tensors[name].clone()
                index.view(-1)[place] = bad
                if cell.device.type == "cuda":
                    call(**{name: index})
                    torch.cuda.synchronize()  # which would report a stray access
                    continue
                with pytest.raises(IndexError, match=f"^{name} must"):
                    call(**{name: index})


@pytest.mark.only("cpu")
def test_a_back_end_refuses_the_tensors_of_another_device(cell, monkeypatch):
    call = Call("dist", cell, backward=False)
    call()  # so that the checks have passed a call like it before
    monkeypatch.setattr("fmgnn_fast.backends.cpu.unavailable_reason", lambda device: "not there")
    with pytest.raises(RuntimeError, match=r"'cpu' cannot run on cpu: not there"):
        call()


@pytest.mark.parametrize("op", ["mobius_add", "dist", "transp", "fuse_tangent", "coreset_readout"])
@pytest.mark.parametrize("change", ["replaced", "freed"])
def test_an_input_that_shrinks_before_backward_is_an_error(cell, op, change):
    case = parity.build(op).rounded(torch.float32).on(cell.device)
    name = TABLE[op].vectors[-1]
    x = case.arguments[name].requires_grad_()
    out = case.call()
    if change == "replaced":
        x.data = x.new_zeros(2, 8)
    else:
        x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=f"^{name} (must have shape|needs)"):
        out.sum().backward()


def test_an_exported_program_takes_strided_pairs_and_refuses_bad_ones():
    decoder, e, pairs = FermiDiracDecoder(), torch.randn(9, 4), torch.randint(9, (6, 2))
    exported = torch.export.export(decoder, (e, pairs.T.contiguous())).module()
    assert_close(exported(e, pairs.T), decoder(e, pairs.T))
    with pytest.raises(IndexError, match=r"^pairs must hold indices in the range \[0, 9\)"):
        exported(e, pairs.T + 9)


def zeros(*shape):
    return torch.zeros(()).expand(shape)


@pytest.mark.only("reference", "cpu")
@pytest.mark.parametrize(
    ("axis", "function"),
    [
        ("width", lambda n: ops.expmap0(zeros(1, n), -1.0)),
        ("width", lambda n: ops.cdist(zeros(1, n), zeros(1, n))),
        ("landmarks", lambda n: ops.coreset_readout(zeros(1, 1, 2), zeros(n, 2), [-1.0])),
    ],
)
def test_a_size_at_its_limit_runs_and_one_past_it_is_named(cell, axis, function):
    limit = LIMITS[axis][1]
    assert not function(limit).any()
    with pytest.raises(ValueError, match=f"{axis} from 1 to the limit of {limit:,}"):
        function(limit + 1)
