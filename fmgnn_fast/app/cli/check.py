"""`fmgnn-fast check`."""

import torch
import typer

from fmgnn_fast import backend_for
from fmgnn_fast.app.cli import _common
from fmgnn_fast.diagnostics import availability, measure, parity


def check(device: _common.Device = "auto") -> None:
    """Say which back ends run here, why the others do not, and whether each one is right.

    Each runs a step of the default model, and then every op. The exit status is 1 if one is
    wrong, or if FMGNN_BACKEND names one that cannot run.
    """
    target = measure.select_device(device)
    hardware = torch.cuda.get_device_name(target) if target.type == "cuda" else "no GPU in use"
    typer.echo(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {hardware}")
    typer.echo("Errors are against the reference, and relative to the largest entry.")
    found = availability.of_backends(target)
    faults = [f"{one.backend} failed" for one in found if not _check_backend(*one)]
    try:
        chosen = backend_for(torch.empty(0, device=target))
    except (RuntimeError, ValueError) as error:
        faults.append(f"FMGNN_BACKEND is set, and {error}")
    if faults:
        typer.echo(f"\nVerdict: FAILED: {'; '.join(faults)}")
        raise typer.Exit(1)
    runs_on = "the slow reference, with no kernels" if chosen == "reference" else chosen
    typer.echo(f"\nVerdict: all that runs here is right. On {target}, models run on {runs_on}.")


def _check_backend(name: str, device: torch.device, obstacle: str | None) -> bool:
    """Prints the back end's errors. Returns False if it can run, and is wrong."""
    from fmgnn_fast.diagnostics import default_model  # loads PyG

    if obstacle:
        typer.echo(f"\n{name}: not available on {device}: {obstacle}")
        return True
    if name == "triton":
        typer.echo("\nRunning triton. Compiling its kernels for the first time takes minutes.")
    limits = parity.VALUE_TOLERANCE, parity.GRADIENT_TOLERANCE
    try:
        rows = [
            (str(variant), default_model.step_errors(variant, name, device), variant.tolerances)
            for variant in default_model.VARIANTS
            if not (variant.autocast and name == "reference")  # it would be its own judge
        ]
        rows += [(op, errors, limits) for op, errors in parity.worst_errors(name, device).items()]
    # A compiler or a driver can raise anything, and the other back ends still deserve a report.
    except Exception as error:
        typer.echo(f"\n{name}: FAILED on {device}: {type(error).__name__}: {error}")
        return False
    table = []
    for what, (value, gradient), (value_limit, gradient_limit) in rows:
        state = "" if value <= value_limit and gradient <= gradient_limit else "FAILED"
        figures = f"{value:.1e}", f"{value_limit:.0e}", f"{gradient:.1e}", f"{gradient_limit:.0e}"
        table.append((f"  {what}", *figures, state))
    right = not any(state for *_, state in table)
    typer.echo(f"\n{name}: {'ok' if right else 'FAILED'} on {device}")
    _common.print_table(("", "values", "limit", "gradients", "limit", ""), table)
    return right
