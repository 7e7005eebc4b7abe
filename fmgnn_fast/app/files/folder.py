"""A folder of JSON and safetensors that is replaced atomically, and knows when it is damaged.

The tensors' file is named after its checksum, so new tensors never overwrite the ones in use.
Renaming the new JSON into place is then the one step that replaces the whole.
"""

import hashlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import OutOfMemoryError, Tensor

from fmgnn_fast._whole_files import keep_permissions, naming_write_errors
from fmgnn_fast.app.files import tensor_file
from fmgnn_fast.app.files.replacing import SAVED_FILE

FORMAT = "fmgnn-fast"
FORMAT_VERSION = 3
Packed = tuple[dict[str, Any], dict[str, Tensor]]  # what the JSON holds, and the tensors
Writable = tuple[dict[str, Any], tensor_file.Tensors]  # the same, but tables may come in slices

_log = logging.getLogger("fmgnn_fast")
# What Python raises on content of an unexpected shape. Deep nesting is a RuntimeError.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


@contextmanager
def one_writer(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Locks the folder against other processes and threads. A dead process's lock is freed."""
    file = Path(folder).resolve() / ".lock"
    lock = FileLock(file, timeout=0, is_singleton=True)
    with naming_write_errors(Path(folder)):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
            if lock.lock_counter == 1 and not file.exists():  # its last holder just removed it
                lock.release()
                raise Timeout(str(file))
        except Timeout:
            raise ValueError(
                f"another run is writing to {folder}: wait for it, or choose another folder"
            ) from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows cannot remove an open file
                file.unlink()
        lock.release()


class Slot:
    """`NAME.json` and `NAME-CHECKSUM.safetensors` in a folder. Other files are left alone."""

    def __init__(self, folder: str | os.PathLike[str], name: str) -> None:
        self.folder, self._name = Path(folder), name
        self._json = self.folder / f"{name}.json"
        self._staging = self.folder / f".{name}.partial"

    def exists(self) -> bool:
        return self._json.exists()

    def kind(self) -> str:
        """Returns which kind of run wrote the JSON. Damage is left for `read` to report."""
        with suppress(OSError, *_MALFORMED):
            return str(json.loads(self._json.read_bytes())["kind"])
        return "network"  # earlier releases gave a network no such entry

    def claim(self) -> None:
        """Fails now if a write would fail later, or would replace another program's file."""
        with one_writer(self.folder), self._staged():
            if self.exists() and not (
                self._json.is_file() and FORMAT.encode() in self._json.read_bytes()
            ):
                raise ValueError(
                    f"{self._json} is not a file of {FORMAT}: move it, or save elsewhere"
                )

    def write(self, content: dict[str, Any], tensors: tensor_file.Tensors) -> None:
        self.claim()
        with one_writer(self.folder), self._staged():
            new_tensors, new_json = self._staging / "tensors", self._staging / "json"
            tensor_file.write(new_tensors, tensors)
            checksum = file_checksum(new_tensors)
            head = {"format": FORMAT, "format_version": FORMAT_VERSION}
            document = head | content | {"tensors_sha256": checksum}
            document["sha256"] = _json_checksum(document)
            new_json.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", "utf-8")
            # A checkpoint holds the same weights as a model, so each is as private as the other.
            keep_permissions(new_json, self._saved_files("*"))
            keep_permissions(new_tensors, [new_json])
            _move_durably(new_tensors, self._tensors(checksum))
            _move_durably(new_json, self._json)
            for file in set(self._tensor_files()) - {self._tensors(checksum)}:
                file.unlink()

    def read(self) -> Packed:
        content, file = self.read_content()
        with self.parsing():
            return content, load_file(file)

    def read_content(self) -> tuple[dict[str, Any], Path]:
        """Checks both files, and returns what the JSON holds and the tensors' file."""
        if not self._json.is_file():
            raise ValueError(f"{self.folder} is not a model folder: it has no {self._json.name}")
        with self.parsing(f"{self._json.name} is not the JSON of a {self._name}"):
            document = json.loads(self._json.read_bytes())
            is_later = document["format_version"] > FORMAT_VERSION
        if is_later:
            raise ValueError(
                f"{self.folder} has format version {document['format_version']}, and this release "
                f"reads up to version {FORMAT_VERSION}: upgrade {FORMAT}"
            )
        with self.parsing():
            if document.pop("sha256", None) != _json_checksum(document):
                raise ValueError(f"{self._json.name} does not match its checksum")
            file = self._tensors(document["tensors_sha256"])
            if file not in self._tensor_files():
                raise ValueError(f"{file.name} is missing")
            if file_checksum(file) != document["tensors_sha256"]:
                raise ValueError(f"{file.name} does not match its checksum")
            return document, file

    @contextmanager
    def parsing(self, cause: str | None = None) -> Iterator[None]:
        """Reports content that the code inside cannot use as damage to this folder."""
        try:
            yield
        except OutOfMemoryError:  # a full GPU is no damage
            raise
        except (*_MALFORMED, SafetensorError) as error:
            found = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            cause = cause or " ".join(found.split())
            raise ValueError(f"the {self._name} in {self.folder} is damaged: {cause}") from error

    def set_aside(self) -> Path:
        """Moves the files to a new subfolder, where the run can still be resumed, and says so."""
        names = (self.folder / f"interrupted-{number}" for number in itertools.count(1))
        with one_writer(self.folder):
            aside = next(name for name in names if not os.path.lexists(name))
            aside.mkdir()
            # Wherever a kill leaves the JSON, its tensors lie beside it.
            for file in self._tensor_files():
                _link_or_copy(file, aside / file.name)
            self._json.rename(aside / self._json.name)
            self.remove()
        _log.warning(
            f"Warning: {self.folder} held the {self._name} of an unfinished run, which is now in "
            f"{aside}. To go on with it, repeat its command with --out {aside} --resume"
        )
        return aside

    def remove(self) -> None:
        for file in (self._json, *self._tensor_files()):
            file.unlink(missing_ok=True)

    def _tensors(self, checksum: str) -> Path:
        return self.folder / f"{self._name}-{checksum[:16]}.safetensors"

    def _tensor_files(self) -> list[Path]:
        return self._saved_files(f"{self._name}-*")

    def _saved_files(self, pattern: str) -> list[Path]:
        files = self.folder.glob(pattern)
        return [file for file in files if SAVED_FILE.fullmatch(file.name) and file.is_file()]

    @contextmanager
    def _staged(self) -> Iterator[None]:
        """A private subfolder for new files, which is removed even if the disk fills up."""
        with naming_write_errors(self.folder):
            self._staging.mkdir(0o700, exist_ok=True)  # a killed run may have left it
            try:
                yield
            finally:
                shutil.rmtree(self._staging, ignore_errors=True)


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json_checksum(document: dict[str, Any]) -> str:
    """Returns a checksum of the values, so that other line ends, as from git, are no damage."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # not every file system has links
        shutil.copy2(source, target)


def _move_durably(source: Path, target: Path) -> None:
    """Moves a file, so that a power cut loses neither its content nor the order of two moves."""
    _sync(source)
    source.replace(target)
    if os.name == "posix":  # Windows cannot open a folder
        _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
