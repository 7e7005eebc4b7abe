"""A folder of JSON and safetensors that is replaced atomically, and knows when it is damaged.

The tensors' file is named after its checksum, so new tensors never overwrite the ones in use.
Renaming the new JSON into place is then the one step that replaces the whole.
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

FORMAT = "fmgnn-fast"
FORMAT_VERSION = 1


class Slot:
    """`NAME.json` and `NAME-CHECKSUM.safetensors` in a folder. Other files are left alone."""

    def __init__(self, folder: str | os.PathLike[str], name: str) -> None:
        self.folder, self._name = Path(folder), name
        self._json = self.folder / f"{name}.json"
        self._staging = self.folder / f".{name}.partial"

    def exists(self) -> bool:
        return self._json.exists()

    def claim(self) -> None:
        """Fails now if a write would fail later, or would replace another program's file."""
        self._staging.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self._staging)
        if self.exists() and FORMAT.encode() not in self._json.read_bytes():
            raise ValueError(f"{self._json} is not a file of {FORMAT}: move it, or save elsewhere")

    def write(self, content: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        from safetensors.torch import save_file

        self.claim()
        self._staging.mkdir()
        new_tensors, new_json = self._staging / "tensors", self._staging / "json"
        save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, new_tensors)
        checksum = _file_checksum(new_tensors)
        head = {"format": FORMAT, "format_version": FORMAT_VERSION}
        document = head | content | {"tensors_sha256": checksum}
        document["sha256"] = _json_checksum(document)
        new_json.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", "utf-8")
        shutil.copymode(new_json, new_tensors)  # safetensors ignores the umask
        _move_durably(new_tensors, self._tensors(checksum))
        _move_durably(new_json, self._json)
        self._remove_tensors(keep=self._tensors(checksum))

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        from safetensors.torch import load_file

        if not self.exists():
            raise ValueError(f"{self.folder} is not a model folder: it has no {self._json.name}")
        try:
            document = json.loads(self._json.read_bytes())
            is_later = document["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{self._json.name} is not the JSON of a {self._name}") from error
        if is_later:
            raise ValueError(
                f"{self.folder} has format version {document['format_version']}, and this release "
                f"reads up to version {FORMAT_VERSION}: upgrade {FORMAT}"
            )
        if document.pop("sha256", None) != _json_checksum(document):
            raise self._damaged(f"{self._json.name} does not match its checksum")
        file = self._tensors(document["tensors_sha256"])
        if not file.is_file():
            raise self._damaged(f"{file.name} is missing")
        if _file_checksum(file) != document["tensors_sha256"]:
            raise self._damaged(f"{file.name} does not match its checksum")
        return document, load_file(file)

    def remove(self) -> None:
        self._json.unlink(missing_ok=True)
        self._remove_tensors(keep=None)

    def _tensors(self, checksum: str) -> Path:
        return self.folder / f"{self._name}-{checksum[:16]}.safetensors"

    def _remove_tensors(self, keep: Path | None) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        for file in self.folder.iterdir():
            if (
                re.fullmatch(rf"{self._name}-[0-9a-f]{{16}}\.safetensors", file.name)
                and file != keep
            ):
                file.unlink()

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"the {self._name} in {self.folder} is damaged: {cause}")


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json_checksum(document: dict[str, Any]) -> str:
    """Of the values, so that a change of line ends, as by git, is no damage."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _move_durably(source: Path, target: Path) -> None:
    """Neither the content nor the order of two moves is lost with the power."""
    _sync(source)
    source.replace(target)
    if os.name == "posix":  # Windows cannot open a folder
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
