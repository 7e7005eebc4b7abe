"""Writes a file whole or not at all, for the index and for the application."""

import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

_NAME_IN_A_PREFIX = 48  # characters, so that the temporary folder's name stays under 255 bytes


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A new file of the same name, which takes this one's place and permissions if all goes well.

    A symbolic link stays, and the file that it leads to is replaced.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it exists, and is not a plain file")
    with naming_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{target.name[:_NAME_IN_A_PREFIX]}.partial-"
        _remove_what_killed_writers_left(target.parent, prefix)
        with tempfile.TemporaryDirectory("", f"{prefix}{os.getpid()}-", target.parent) as folder:
            yield (partial := Path(folder, path.name))
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
            keep_permissions(partial, [target] if target.exists() else [])
            partial.replace(target)


def keep_permissions(new: Path, replaced: Sequence[Path]) -> None:
    """Allows nobody more on the new file than on any of those that it stands in for."""
    if not replaced:
        return
    mode = 0o777
    for old in map(Path.stat, replaced):
        mode &= old.st_mode
    if old.st_gid != new.stat().st_gid:
        try:
            os.chown(new, -1, old.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    new.chmod(mode)


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """Makes an error name the user's path, where the system's names a temporary file or none."""
    try:
        yield
    except (FileExistsError, NotADirectoryError) as error:
        raise OSError(f"cannot write {path}: a file stands where a folder must be") from error
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def _remove_what_killed_writers_left(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{glob.escape(prefix)}*-*"):
        process = folder.name.removeprefix(prefix).partition("-")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(folder, ignore_errors=True)
