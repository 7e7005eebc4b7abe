"""`fmgnn-fast check`."""

import torch
import typer

from fmgnn_fast import backends
from fmgnn_fast.cli import _common
from fmgnn_fast.diagnostics import parity


def check(device: _common.Device = "auto") -> None:
    """Say which back ends run here, why the others do not, and how exact each one is.

    The exit status is 1 if a back end runs and is wrong.
    """
    target = _common.find_device(device)
    hardware = torch.cuda.get_device_name(target) if target.type == "cuda" else "no GPU in use"
    typer.echo(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {hardware}")
    typer.echo(
        "Errors in float32 against the float64 reference; the limits are "
        f"{parity.VALUE_TOLERANCE:.0e} (values) and {parity.GRADIENT_TOLERANCE:.0e} (gradients)."
    )
    places = {name: torch.device("cpu") if name == "cpu" else target for name in backends.NAMES}
    results = [_check_backend(name, place) for name, place in places.items()]
    if not all(results):
        raise typer.Exit(1)


def _check_backend(name: str, device: torch.device) -> bool:
    """Print the back end's state. False if it is there and fails."""
    if reason := backends.unavailable_reason(name, device):
        typer.echo(f"\n{name}: not available on {device}: {reason}")
        return True
    try:
        errors = parity.worst_errors(name, device)
    # A compiler or a driver can raise anything, and the other back ends still deserve a report.
    except Exception as error:
        typer.echo(f"\n{name}: FAILED on {device}: {type(error).__name__}: {error}")
        return False
    right = {
        op: value <= parity.VALUE_TOLERANCE and gradient <= parity.GRADIENT_TOLERANCE
        for op, (value, gradient) in errors.items()
    }
    typer.echo(f"\n{name}: {'ok' if all(right.values()) else 'FAILED'} on {device}")
    _common.print_table(
        ("  op", "values", "gradients", ""),
        (
            (f"  {op}", f"{value:.1e}", f"{gradient:.1e}", "" if right[op] else "FAILED")
            for op, (value, gradient) in errors.items()
        ),
    )
    return all(right.values())
