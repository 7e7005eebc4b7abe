"""What a run measures, from its options."""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from fmgnn_fast import backend_for, backends, use_backend
from fmgnn_fast.diagnostics.measure import select_device

T = TypeVar("T")

KINDS = ("ours", "reference", "floor", "eager", "compiled", "geoopt", "pyg", "torch")


class Variant(NamedTuple):
    dtype: torch.dtype
    width: int

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}-d{self.width}"


@dataclass(frozen=True)
class Plan:
    device: torch.device
    size: str = "default"
    contenders: tuple[str, ...] = ()
    rounds: int | None = None
    dropout: float = 0.0
    root: Path | None = None

    @classmethod
    def from_options(cls, options: Namespace) -> Plan:
        device = select_device(options.device)
        chosen = tuple(options.contenders.split(",")) if options.contenders else ()
        if unknown := set(chosen) - {*KINDS, *backends.NAMES}:
            known = ", ".join(dict.fromkeys(KINDS + backends.NAMES))
            raise ValueError(f"--contenders takes {known}; got {', '.join(unknown)}")
        if options.rounds is not None and options.rounds < 1:
            raise ValueError(f"--rounds must be at least 1, got {options.rounds}")
        is_named = device.type == "cpu" and os.environ.get("FMGNN_CPU_ISA")
        if is_named and (reason := backends.unavailable_reason("cpu", device)):
            raise ValueError(f"the cpu back end cannot be timed: {reason}")
        rounds = options.rounds or (1 if options.size == "tiny" else None)
        return cls(device, options.size, chosen, rounds, options.dropout, options.root)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def tiny(self) -> bool:
        return self.size == "tiny"

    @property
    def large(self) -> bool:
        return self.size == "large"

    @property
    def interpreted(self) -> bool:
        return os.environ.get("TRITON_INTERPRET") == "1"

    @property
    def variants(self) -> list[Variant]:
        dtypes = (torch.float32, torch.bfloat16) if self.on_gpu or self.tiny else (torch.float32,)
        widths = self.pick(tiny=[8], cpu=[64], gpu=[64, 128])
        return [Variant(dtype, width) for width in widths for dtype in dtypes]

    def pick(self, *, tiny: T, cpu: T, gpu: T) -> T:
        return tiny if self.tiny else gpu if self.on_gpu else cpu

    def either(self, *, cpu: list[T], gpu: list[T]) -> list[T]:
        """Returns the list for this device.

        A rehearsal takes both, so that it runs the code of both.
        """
        return self.pick(tiny=cpu + gpu, cpu=cpu, gpu=gpu)

    def wants(self, name: str, kind: str) -> bool:
        return not self.contenders or name in self.contenders or kind in self.contenders

    def backends(self, op: str | None = None) -> list[str]:
        """The kernel back ends that run `op` here, the default one first."""
        probe = torch.empty(0, device=self.device)

        def runs(name: str) -> bool:
            if backends.unavailable_reason(name, self.device):
                return False
            with use_backend(name):
                return backend_for(probe, op) == name

        # The interpreter's times mean nothing, and at full size it would take days.
        names = [
            n for n in backends.NAMES[1:] if self.tiny or n != "triton" or not self.interpreted
        ]
        return sorted(filter(runs, names), key=lambda name: name != backend_for(probe, op))
