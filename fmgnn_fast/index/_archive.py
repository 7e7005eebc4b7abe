"""The file of a saved index: a ZIP archive of JSON and raw bytes, each with its checksum."""

import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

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
