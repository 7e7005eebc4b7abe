"""A safetensors file, written and read a slice at a time. Its own library takes whole tensors.

The layout is the header's length in 8 bytes, a JSON header, and the tensors' bytes without gaps.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fmgnn_fast.app.files import heap
from fmgnn_fast.app.processes.collectives import as_bytes
from fmgnn_fast.app.processes.sliced import Sliced, spans

Tensors = Mapping[str, Tensor | Sliced]

_DTYPES = {
    "F64": torch.float64,
    "I64": torch.int64,
    "F32": torch.float32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Stored(NamedTuple):
    """Where a tensor lies in a file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int

    def slices(self, path: Path) -> Iterator[Tensor]:
        """Yields the tensor's `spans`. They are read and not mapped, so that they leave memory."""
        with path.open("rb") as file:
            file.seek(self.offset)
            for first, end in spans(self.shape or (1,), self.dtype):
                rows = torch.empty(end - first, *self.shape[1:], dtype=self.dtype)
                file.readinto(as_bytes(rows).numpy().data)
                yield rows

    def rows(self) -> list["Stored"]:
        """Returns each row as a tensor of its own."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        offsets = (self.offset + row * size for row in range(self.shape[0]))
        return [Stored(self.shape[1:], self.dtype, offset) for offset in offsets]


def in_file_order(tensors: Tensors) -> list[tuple[str, Tensor | Sliced]]:
    """Wide dtypes come first, so that every tensor is aligned."""
    dtypes = [*_DTYPES.values()]
    return sorted(tensors.items(), key=lambda entry: (dtypes.index(entry[1].dtype), entry[0]))


def write(path: Path, tensors: Tensors) -> None:
    entries, names = in_file_order(tensors), {dtype: name for name, dtype in _DTYPES.items()}
    header, end = {}, 0
    for name, x in entries:
        span = [end, end := end + math.prod(x.shape) * x.dtype.itemsize]
        header[name] = {"dtype": names[x.dtype], "shape": [*x.shape], "data_offsets": span}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, x in entries:
            for part in x.slices if isinstance(x, Sliced) else [x]:
                file.write(as_bytes(part.cpu()).numpy().data)
                heap.trim_if_grown()
        assert file.tell() == 8 + len(text) + end, "the slices do not add up to their tensors"


def read_header(path: Path) -> dict[str, Stored]:
    """Raises if a tensor would not fit its place in the file."""
    size, found = path.stat().st_size, {}
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(start, size) - 8))
    for name, entry in header.items():
        (first, end), shape, dtype = entry["data_offsets"], entry["shape"], _DTYPES[entry["dtype"]]
        is_inside = 0 <= first <= end <= size - start and min(shape, default=0) >= 0
        if not is_inside or end - first != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{name} does not fit its place in {path.name}")
        found[name] = Stored(tuple(shape), dtype, start + first)
    return found
