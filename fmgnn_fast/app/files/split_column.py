"""A column that says which rows are for training, validation and the test."""

from collections.abc import Iterator

import numpy as np

from fmgnn_fast.app.files.names import SPLITS, excerpt
from fmgnn_fast.app.files.tables import Table, first_row, read_share
from fmgnn_fast.app.processes.division import ALONE, Division

_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


def read_split(table: Table, column: int, division: Division = ALONE) -> dict[str, np.ndarray]:
    """A mask of this process's rows for each of `SPLITS`. An empty cell is in none."""
    cell = f"lower(trim({table.text(column)}))"
    cases = " ".join(f"WHEN {cell} IN {_WORDS[name]} THEN {i}" for i, name in enumerate(SPLITS))
    code = f"(CASE {cases} WHEN {cell} IS NULL THEN {len(SPLITS)} END)::TINYINT AS code"

    def read(share: Division) -> Iterator[np.ndarray]:
        for batch in table.scan(code, division=share):
            if batch["code"].null_count:
                row = first_row(batch, batch["code"].is_null())
                found = f"column {table.name(column)} is {excerpt(table.cell(row, column))}"
                cause = f"{found}, and --split takes train, val, test or an empty cell"
                raise table.error(row, cause)
            yield batch["code"].to_numpy().copy()

    codes = np.concatenate([np.empty(0, np.int8), *read_share(read, division)])
    return {name: codes == i for i, name in enumerate(SPLITS)}
