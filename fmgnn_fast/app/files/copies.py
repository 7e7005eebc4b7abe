"""The copies of an input file that the machines of one run read."""

from pathlib import Path

from fmgnn_fast.app.files.folder import file_checksum
from fmgnn_fast.app.processes.division import Division


def check_copies(path: Path, division: Division) -> None:
    """Refuses copies that differ. Each process takes every so many rows, so some would be lost."""

    def checksums() -> list[str]:
        parts = [path] if path.is_file() else sorted(path.rglob("[!._]*"))
        return [file_checksum(part) for part in parts if part.is_file()]

    division.check_same("files", checksums)
