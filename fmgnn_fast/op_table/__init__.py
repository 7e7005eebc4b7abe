"""The table that declares every op, once.

Each module here that has a list `OPS` declares a family of ops, in the terms of `arguments` and
`declaration`. An op's schema, checks, C++ bindings, test inputs, sanitizer case and benchmark row
follow from its entry. The C++ build reads the table too, so it imports only the standard library.
"""

import importlib
import pkgutil

from .declaration import Op
from .fusion import ATTENTIONS
from .optimizers import StepRates

__all__ = ["ATTENTIONS", "EVERY_OP", "SEARCHES", "TABLE", "UPDATES", "Op", "StepRates"]


def _gathered() -> dict[str, Op]:
    found: dict[str, Op] = {}
    for module in pkgutil.iter_modules(__path__):
        for op in getattr(importlib.import_module(f".{module.name}", __name__), "OPS", ()):
            if found.setdefault(op.name, op) is not op:
                raise ValueError(f"the op table declares {op.name} twice")
    return found


EVERY_OP = _gathered()
# The ops that have gradients, those that work in place, and those that give indices.
TABLE = {name: op for name, op in EVERY_OP.items() if op.result and not op.result_into}
UPDATES = {name: op for name, op in EVERY_OP.items() if not op.result}
SEARCHES = {name: op for name, op in EVERY_OP.items() if op.result_into}
