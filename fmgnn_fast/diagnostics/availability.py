"""Which back ends can run on this machine, and why the others cannot."""

from typing import NamedTuple

import torch

from fmgnn_fast import backends


class Availability(NamedTuple):
    backend: str
    device: torch.device  # where it would run
    obstacle: str | None  # why it cannot, or None if it can


def of_backends(device: torch.device) -> list[Availability]:
    """Says whether each back end can run on `device`. The back end `cpu` is tried on the CPU."""
    places = {name: torch.device("cpu") if name == "cpu" else device for name in backends.NAMES}
    return [
        Availability(name, place, backends.unavailable_reason(name, place))
        for name, place in places.items()
    ]
