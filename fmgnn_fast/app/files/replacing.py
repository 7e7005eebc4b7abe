"""Files that are written whole or not at all, and streams that are only ever added to."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fmgnn_fast._whole_files import naming_write_errors, replacing_file

SAVED_FILE = re.compile(r"(model|checkpoint)(\.json|-[0-9a-f]{16}\.safetensors)")
_MOST_LINKS = 40  # as in Linux


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file of the same name to write, which takes this one's place if all goes well.

    A symbolic link stays, and the file that it leads to is replaced. A stream gets a copy.
    """
    streams = is_stream(path)
    _check_not_saved(path)
    with _adding_to_stream(path) if streams else replacing_file(path) as partial:
        yield partial


@contextmanager
def _adding_to_stream(path: Path) -> Iterator[Path]:
    with naming_write_errors(path), tempfile.TemporaryDirectory() as folder:
        yield (partial := Path(folder, path.name))
        # Opened by its name, a descriptor would lose its position in the file behind it.
        descriptor = _descriptor(path)
        with (
            partial.open("rb") as content,
            open(path if descriptor is None else os.dup(descriptor), "ab") as stream,
        ):
            shutil.copyfileobj(content, stream)


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuses an output that is, or links to, an input, another output or a model's file."""
    for number, path in enumerate(outputs):
        if path is None:
            continue
        _check_not_saved(path)
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder, and not a file")
        if path.exists() and not path.is_file():  # a pipe or a device loses nothing
            continue
        real = Path(os.path.realpath(path))
        for other in filter(None, (*inputs, *([] if is_stream(path) else outputs[:number]))):
            is_same = path.exists() and other.exists() and path.samefile(other)
            if is_same or real == Path(os.path.realpath(other)):
                raise ValueError(f"{path} is also given as {other}, and would be overwritten")
            if other.is_dir() and real.is_relative_to(other.resolve()):
                raise ValueError(f"{path} would be written among the parts of the input {other}")


def _check_not_saved(path: Path) -> None:
    """Refuses a path that leads to a file of any model folder. Only a new model replaces those."""
    for name in (path, Path(os.path.realpath(path))):
        beside = [name.with_name(f"{slot}.json") for slot in ("model", "checkpoint") if name.name]
        if SAVED_FILE.fullmatch(name.name) and any(map(Path.exists, beside)):
            raise ValueError(f"{path} belongs to a saved model, and would be overwritten")


def is_stream(path: Path) -> bool:
    """Whether this is a device, a pipe, or an open descriptor such as /dev/stdout."""
    return _descriptor(path) is not None or (
        path.exists() and not (path.is_file() or path.is_dir())
    )


def _descriptor(path: Path) -> int | None:
    """The number of this process's open file that the path leads to, by way of /dev/fd."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    raise OSError(f"{path} is a loop of symbolic links")
