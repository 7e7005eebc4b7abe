"""Imports the parts that need more than torch, which an install with `--no-deps` lacks."""

import importlib
from types import ModuleType


def import_part(module: str, needed_by: str) -> ModuleType:
    """Imports a module of this package.

    If a dependency is missing, the error says how to get it.
    """
    try:
        return importlib.import_module(f"fmgnn_fast.{module}")
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        raise ModuleNotFoundError(
            f"{needed_by} needs the module {missing}: "
            "install fmgnn-fast again with pip, without --no-deps",
            name=missing,
        ) from error
