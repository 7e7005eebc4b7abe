"""A column that says which rows are for training, validation and the test."""

import numpy as np

from fmgnn_fast.app.files.names import SPLITS, excerpt
from fmgnn_fast.app.files.tables import Table, first_row

_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


def read_split(table: Table, column: int) -> dict[str, np.ndarray]:
    """A mask of the rows for each of `SPLITS`. An empty cell is in none."""
    cell = f"lower(trim({table.text(column)}))"
    cases = " ".join(f"WHEN {cell} IN {_WORDS[name]} THEN {i}" for i, name in enumerate(SPLITS))
    code = f"(CASE {cases} WHEN {cell} IS NULL THEN {len(SPLITS)} END)::TINYINT AS code"
    parts = []
    for batch in table.scan(code):
        if batch["code"].null_count:
            row = first_row(batch, batch["code"].is_null())
            found = f"column {table.name(column)} is {excerpt(table.cell(row, column))}"
            raise table.error(row, f"{found}, and --split takes train, val, test or an empty cell")
        parts.append(batch["code"].to_numpy().copy())
    codes = np.concatenate(parts)
    return {name: codes == i for i, name in enumerate(SPLITS)}
