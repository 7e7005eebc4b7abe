"""The one way to a kernel, from the dispatcher and from eager calls alike.

A native kernel trusts its arguments, and a call can reach it without the public function: from an
exported program, through `torch.ops`, or in a backward pass whose inputs have since been replaced.
So `checked_pass` stands before every launch.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fmgnn_fast import _checks, backends
from fmgnn_fast.backends.kernel import Kernel, Pass
from fmgnn_fast.op_table import Op
from fmgnn_fast.ops._row_counts import LengthRule, length_rule, obeys, signature_but_for_lengths
from fmgnn_fast.ops._validation import check_backend, check_indices, check_signature, demands_of

# Calls that differ only in their addresses and values pass or fail alike, and are launched alike.
# For each signature: the pass, and for each tensor its position, item size and span in bytes.
_prepared: dict[tuple[Any, ...], tuple[Pass, list[tuple[int, int, int]]]] = {}
# For the calls that have passed, by their signature without the tensors' lengths.
_length_rules: dict[tuple[Any, ...], LengthRule] = {}
_MOST_REMEMBERED = 4096


class NoMemoryError(RuntimeError):
    """A tensor whose values only torch's dispatcher can reach, such as a wrapper or a fake."""


def launch(
    op: Op,
    backend: str,
    args: Sequence[Any],
    grad: Tensor | None = None,
    needs: Sequence[bool] | None = None,
) -> Any:
    """Check a pass and run it, on any named back end. `grad` and `needs` are those of backward."""
    check_backend(op, backend, args[0])
    values = [*args] if needs is None else [*args, grad]
    return checked_pass(op, backend, values, needs)(values)


def checked_pass(
    op: Op, backend: str, values: list[Any], needs: Sequence[bool] | None = None
) -> Pass:
    """The pass to call on `values`, on a back end that has the op. Every call pays for this."""
    kernel = backends.kernel(backend, op.name)
    signature: list[Any] = [kernel, None if needs is None else tuple(needs)]
    try:
        for x in values:
            if x is not None and isinstance(x, Tensor):
                signature += x.shape, x.stride(), x.dtype, x.is_cpu or x.device, x.is_neg()
            else:
                signature.append(x)
        prepared = _prepared.get(key := tuple(signature))
    except (RuntimeError, TypeError):  # some layouts have no strides, or no plain shape
        check_signature(op, backend, values, needs)
        raise
    if prepared is None:
        if len(_prepared) >= _MOST_REMEMBERED:
            _prepared.clear()
            _length_rules.clear()
        prepared = _prepared[key] = _prepare(op, backend, kernel, values, needs)
    run, spans = prepared
    _check_storage(op, values, spans)
    return run


def _check_storage(op: Op, values: Sequence[Any], spans: list[tuple[int, int, int]]) -> None:
    """Raises unless each tensor has memory of its own, and enough. A signature shows neither.

    A storage can shrink or be freed under a tensor that keeps its shape, as sharding does. That of
    a wrapper, or of a fake or zero tensor, has the right size and no address.
    """
    for position, itemsize, span in spans:
        x = values[position]
        try:
            storage = x.untyped_storage()
            address = storage.data_ptr()
        except RuntimeError:
            raise _no_memory(_name_at(op, position), x) from None
        needed = x.storage_offset() * itemsize + span
        if (needed > storage.nbytes() or not address) and span:
            if needed > storage.nbytes():
                raise _checks.storage_error(_name_at(op, position), needed, storage.nbytes())
            raise _no_memory(_name_at(op, position), x)


def _name_at(op: Op, position: int) -> str:
    return (*op.arguments, "grad")[position]


def _no_memory(name: str, x: Tensor) -> NoMemoryError:
    _checks.check_dense(name, x)
    return NoMemoryError(
        f"{name} must hold its values in memory of its own, which this {type(x).__name__} does not"
    )


def _prepare(
    op: Op, backend: str, kernel: Kernel, values: list[Any], needs: Sequence[bool] | None
) -> tuple[Pass, list[tuple[int, int, int]]]:
    """Checks a new signature, and plans its launch."""
    but_for_lengths = signature_but_for_lengths(values)
    needs = None if needs is None else tuple(needs)
    rule = _length_rules.get(kind := (kernel, needs, but_for_lengths))
    if rule is not None and obeys(rule, values):
        spans = [(i, x.itemsize, x.nbytes) for i, x in enumerate(values) if isinstance(x, Tensor)]
        copied = []
    else:
        check_signature(op, backend, values, needs)
        demands = demands_of(op, values)
        spans = [(d.position, values[d.position].itemsize, d.storage_bytes) for d in demands]
        _check_storage(op, values, spans)  # before anything is copied
        copied = [demand.position for demand in demands if demand.needs_copy]
        if but_for_lengths is not None:
            _length_rules[kind] = length_rule(op, values)
    checks_indices = bool(op.indices) and backend != "cpu"  # whose kernels check them themselves

    def with_copies(values: list[Any]) -> list[Any]:
        for position in copied:
            values[position] = values[position].resolve_neg().contiguous()
        return values

    run = kernel.prepare(with_copies([*values]), needs)

    def copy_and_run(values: list[Any]) -> Any:
        if checks_indices:
            check_indices(op, values, backward=needs is not None)
        return run(with_copies(values))

    return copy_and_run if copied or checks_indices else run, spans
