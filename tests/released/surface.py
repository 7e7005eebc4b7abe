"""Describes the public surface of the `fmgnn_fast` that is imported, as plain data."""

import importlib
import inspect

import torch
import typer

MODULES = ("", ".ops", ".nn", ".lorentz", ".optim", ".geoopt", ".hypll")
LOADED_ON_USE = ("fit", "embed", "load", "Model", "Embedding", "NeighborLoader")
# Only torch or PyG calls these, and the manual does not show them.
HOOKS = {"extra_repr", "filter_fn"}


def public_names():
    """What an `__all__` lists or the manual describes, with the methods that our classes define."""
    for suffix in MODULES:
        module = importlib.import_module(f"fmgnn_fast{suffix}")
        for name in (*module.__all__, *(() if suffix else LOADED_ON_USE)):
            yield f"{module.__name__}:{name}"
            if inspect.isclass(value := getattr(module, name)):
                ours = [base for base in value.__mro__ if base.__module__.startswith("fmgnn_fast")]
                members = {member for base in ours for member in vars(base) if member[0] != "_"}
                yield from (
                    f"{module.__name__}:{name}.{member}" for member in sorted(members - HOOKS)
                )


def parameters(value):
    """Each one as it is written in Python, without its annotation. None if `value` takes none."""
    if not callable(value):
        return None
    listed = inspect.signature(value).parameters.values()
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in listed])
    return str(bare)


def flags():
    """For each command, its positional arguments and its flags; `=` marks one with a value."""
    from fmgnn_fast.app.cli import app

    return {
        name: [
            f"{flag}{'' if option.is_flag else '='}" if flag.startswith("-") else "ARGUMENT"
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def schemas():
    import fmgnn_fast.nn  # noqa: F401

    every = map(str, torch._C._jit_get_all_schemas())
    return sorted(schema for schema in every if schema.startswith("fmgnn_fast::"))
