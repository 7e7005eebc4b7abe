"""The file of a saved index: a ZIP archive of JSON and raw bytes, each with its checksum."""

import glob
import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import psutil

FORMAT, FORMAT_VERSION = "fmgnn-fast index", 1

Parts = Iterable[tuple[str, bytes | memoryview]]
Reader = Callable[[str], bytes]

_JSON = "index.json"
# What zipfile, json and usearch raise on bytes that they cannot use.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError),
    *(LookupError, RuntimeError, TypeError, ValueError),
)


def write(file: IO[bytes], content: dict[str, Any], parts: Parts) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION} | content
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_JSON, json.dumps(document, indent=2))
        for name, data in parts:
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(data)


@contextmanager
def reading(file: IO[bytes], name: str) -> Iterator[tuple[dict[str, Any], Reader]]:
    """Gives the JSON and a reader of parts. Content that the caller cannot use counts as damage."""
    try:
        with zipfile.ZipFile(file) as archive:
            content = json.loads(archive.read(_JSON))
            if content["format"] != FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if content["format_version"] <= FORMAT_VERSION:
                yield content, archive.read
                return
    except _DAMAGE as error:
        raise ValueError(f"{name} is damaged, or is not a saved index: {error}") from error
    raise ValueError(
        f"{name} has format version {content['format_version']}, and this release reads up to "
        f"version {FORMAT_VERSION}: upgrade fmgnn-fast"
    )


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Opens a new file, which takes this one's place and permissions once it is on the disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it exists, and is not a plain file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{target.name}.partial-"
        _remove_what_killed_saves_left(target.parent, prefix)
        with tempfile.TemporaryDirectory("", f"{prefix}{os.getpid()}-", target.parent) as folder:
            with (partial := Path(folder, target.name)).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def _remove_what_killed_saves_left(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{glob.escape(prefix)}*-*"):
        process = folder.name.removeprefix(prefix).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(folder, ignore_errors=True)
