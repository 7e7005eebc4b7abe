"""Results as CSV, TSV or Parquet, written whole or not at all."""

from collections.abc import Mapping
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.io.replacing import replacing
from fmgnn_fast.io.tables import connect, is_parquet, literal

# A spreadsheet runs a cell that begins so. Text that already has apostrophes before such a start
# gets one more, so that no two ids become one.
_FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^-\d+(\.\d+)?$"
_BATCH_ROWS = 2**16


def write_table(path: Path, columns: Mapping[str, pa.Array | np.ndarray]) -> None:
    """The format follows from the name: `.parquet`, `.tsv`, or else CSV; `.gz` compresses text."""
    delimiter = "\t" if ".tsv" in path.name.lower() else ","
    compression = "gzip" if path.suffix.lower() == ".gz" else "none"
    options = f"FORMAT csv, DELIMITER '{delimiter}', COMPRESSION {compression}"
    count = len(next(iter(columns.values())))

    def batch(first: int) -> pa.RecordBatch:
        part = pa.record_batch(
            {k: cells[first : first + _BATCH_ROWS] for k, cells in columns.items()}
        )
        return part if is_parquet(path) else pa.record_batch([*map(_as_text, part)], part.schema)

    batches = map(batch, range(0, count, _BATCH_ROWS))
    with replacing(path) as partial, connect() as database:
        database.register("results", pa.RecordBatchReader.from_batches(batch(0).schema, batches))
        try:
            chosen = "FORMAT parquet" if is_parquet(path) else options
            database.execute(f"COPY results TO {literal(partial)} ({chosen})")
        except duckdb.IOException as error:
            raise OSError(f"cannot write {path}: {error}") from error


def _as_text(cells: pa.Array) -> pa.Array:
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return cells
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _SIGNED_NUMBER)
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
