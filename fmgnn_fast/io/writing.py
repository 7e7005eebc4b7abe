"""Results as CSV, TSV or Parquet, written whole or not at all."""

from collections.abc import Mapping
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.io.replacing import replacing
from fmgnn_fast.io.tables import connect, is_parquet, literal
from fmgnn_fast.io.text_file import COMPRESSIONS

# A spreadsheet runs a cell that begins so. Text that already has apostrophes before such a start
# gets one more, so that no two ids become one.
_FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"
_SIGNED_NUMBER = r"^-\d+(\.\d+)?$"
_BATCH_CELLS = 2**20
PAIR_HEADERS = (["source", "target", "score"], ["source", "target", "distance"])


def write_table(path: Path, columns: Mapping[str, pa.Array | np.ndarray]) -> None:
    """The format follows from the name: `.parquet`, `.tsv`, or else CSV; `.gz` or `.zst` packs it.

    It is written in slices, so the texts of a `DictionaryArray` are never all spelled out at once.
    """
    delimiter = "\t" if ".tsv" in path.name.lower() else ","
    if (compression := COMPRESSIONS.get(path.suffix.lower(), "none")) == "bz2":
        raise ValueError(f"cannot write {path}: results are compressed as .gz or .zst")
    options = f"FORMAT csv, DELIMITER '{delimiter}', COMPRESSION {compression}"
    count, rows = len(next(iter(columns.values()))), max(1, _BATCH_CELLS // len(columns))

    def batch(first: int) -> pa.RecordBatch:
        parts = [pa.array(cells[first : first + rows]) for cells in columns.values()]
        parts = [p.dictionary_decode() if isinstance(p, pa.DictionaryArray) else p for p in parts]
        return pa.record_batch(parts if is_parquet(path) else [*map(as_text, parts)], [*columns])

    batches = map(batch, range(0, count, rows))
    with replacing(path) as partial, connect() as database:
        database.register("results", pa.RecordBatchReader.from_batches(batch(0).schema, batches))
        try:
            chosen = "FORMAT parquet" if is_parquet(path) else options
            database.execute(f"COPY results TO {literal(partial)} ({chosen})")
        except duckdb.IOException as error:
            raise OSError(str(error).rpartition(": ")[2]) from error


def as_text(cells: pa.Array) -> pa.Array:
    """The cells as a CSV file holds them."""
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return cells
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _SIGNED_NUMBER)
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def write_pairs(path: Path, ids: pa.Array, pairs: np.ndarray, name: str, of: np.ndarray) -> None:
    """The ids of `pairs [2, P]`, and a number of each under this name."""
    source, target = (pa.DictionaryArray.from_arrays(side, ids) for side in pairs)
    write_table(path, {"source": source, "target": target, name: of})


def write_vectors(path: Path, ids: pa.Array, vectors: np.ndarray, users: int | None = None) -> None:
    columns = {"id": ids}
    if users is not None:
        is_item = (np.arange(len(ids)) >= users).astype(np.int8)
        columns["side"] = pa.DictionaryArray.from_arrays(is_item, ["user", "item"])
    write_table(path, columns | {f"e{i}": column for i, column in enumerate(vectors.T)})


def write_word2vec(path: Path, ids: pa.Array, vectors: np.ndarray) -> None:
    """The text format of word2vec. It has no quoting, so white space in an id becomes `_`."""
    words = pc.replace_substring_regex(ids, r"[\s\pZ]", "_")
    counts = pc.value_counts(words)
    if len(shared := counts.field("values").filter(pc.greater(counts.field("counts"), 1))):
        raise ValueError(
            f"word2vec's format allows no space in an id, and two ids would both become "
            f"{shared[0].as_py()!r}: write CSV or Parquet instead"
        )
    rows = max(1, _BATCH_CELLS // vectors.shape[1])
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        print(*vectors.shape, file=file)
        for first in range(0, len(vectors), rows):
            part = slice(first, first + rows)
            for word, vector in zip(words[part].to_pylist(), vectors[part].tolist(), strict=True):
                print(word, " ".join(map(repr, vector)), file=file)
