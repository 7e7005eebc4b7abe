"""Results as CSV, TSV or Parquet, written whole or not at all."""

import io
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files.id_arrays import with_sides
from fmgnn_fast.app.files.names import FORMULA, excerpt
from fmgnn_fast.app.files.replacing import replacing
from fmgnn_fast.app.files.tables import connect, is_parquet, literal, log
from fmgnn_fast.app.files.text_file import COMPRESSIONS

T = TypeVar("T")

_SIGNED_NUMBER = r"-\d+(\.\d+)?$"
_BATCH_CELLS = 2**20
WORD2VEC = (".vec", ".w2v", ".word2vec")
_OTHER_FORMATS = r"\.(np[yz]|pt|pkl|bin|h5|jsonl?|xlsx?|feather|arrow|zip|xz)"


def format_of(path: Path) -> tuple[str, str | None]:
    """Returns a file's ending, such as `.csv`, and its compression. It refuses other formats."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    ending = (path.with_suffix("") if compression else path).suffix.lower()
    is_packed_twice = compression and ending in (".parquet", ".pq")
    if compression == "bz2" or is_packed_twice or re.fullmatch(_OTHER_FORMATS, ending):
        raise ValueError(
            f"cannot write {path}: results are .parquet, or text, also compressed as .gz or .zst"
        )
    return ending, compression


def write_table(path: Path, columns: Mapping[str, pa.Array | np.ndarray]) -> None:
    """The format follows from the name: `.parquet`, `.tsv`, or else CSV; `.gz` or `.zst` packs it.

    It is written in slices, so the texts of a `DictionaryArray` are never all spelled out at once.
    """
    ending, compression = format_of(path)
    delimiter = "\t" if ending == ".tsv" else ","
    options = f"FORMAT csv, DELIMITER '{delimiter}', COMPRESSION {compression or 'none'}"
    guarded: list[str] = []
    count, rows = len(next(iter(columns.values()))), max(1, _BATCH_CELLS // len(columns))

    def guard(cells: pa.Array) -> pa.Array:
        if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
            return cells
        is_formula = pc.and_not(
            *(pc.match_substring_regex(cells, f"^{form}") for form in (FORMULA, _SIGNED_NUMBER))
        )
        guarded.extend(cells.filter(is_formula)[:1].to_pylist())
        return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)

    names = [*columns] if is_parquet(path) else guard(pa.array([*columns])).to_pylist()

    def batch(first: int) -> pa.RecordBatch:
        parts = [pa.array(cells[first : first + rows]) for cells in columns.values()]
        parts = [p.dictionary_decode() if isinstance(p, pa.DictionaryArray) else p for p in parts]
        return pa.record_batch(parts if is_parquet(path) else [*map(guard, parts)], names)

    batches = map(batch, range(0, count, rows))
    with replacing(path) as partial, connect() as database:
        database.register("results", pa.RecordBatchReader.from_batches(batch(0).schema, batches))
        try:
            chosen = "FORMAT parquet" if is_parquet(path) else options
            database.execute(f"COPY results TO {literal(partial)} ({chosen})")
        except duckdb.IOException as error:
            raise OSError(str(error).rpartition(": ")[2]) from error
    if guarded:
        log.warning(
            f"In {path}, texts such as {excerpt(guarded[0])} have an apostrophe in front, or a "
            "spreadsheet would run them. fmgnn-fast takes it off when it reads. Parquet has none"
        )


def distinct_names(columns: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Adds `_` to a name that an earlier column has. Readers such as DuckDB ignore letter case."""
    found, taken = dict[str, T](), set[str]()
    for name, cells in columns:
        free = next(
            n for extra in itertools.count() if (n := name + "_" * extra).lower() not in taken
        )
        found[free] = cells
        taken.add(free.lower())
    return found


def write_pairs(
    path: Path, ids: pa.Array, pairs: np.ndarray, name: str, values: np.ndarray
) -> None:
    """Writes the ids of `pairs [2, P]`, and `values [P]` in a column of this name."""
    source, target = (pa.DictionaryArray.from_arrays(side, ids) for side in pairs)
    write_table(path, {"source": source, "target": target, name: values})


def write_vectors(path: Path, ids: pa.Array, vectors: np.ndarray, users: int | None = None) -> None:
    if format_of(path)[0] in WORD2VEC:
        write_word2vec(path, with_sides(ids, users), vectors)
        return
    columns = {"id": ids}
    if users is not None:
        is_item = (np.arange(len(ids)) >= users).astype(np.int8)
        columns["side"] = pa.DictionaryArray.from_arrays(is_item, ["user", "item"])
    write_table(path, columns | {f"e{i}": column for i, column in enumerate(vectors.T)})


def write_word2vec(path: Path, ids: pa.Array, vectors: np.ndarray) -> None:
    """Writes word2vec's text format. It has no quoting, so white space in an id becomes `_`."""
    words = pc.replace_substring_regex(ids, r"[\s\pZ]", "_")
    counts = pc.value_counts(words)
    if len(shared := counts.field("values").filter(pc.greater(counts.field("counts"), 1))):
        raise ValueError(
            f"word2vec's format allows no space in an id, and two ids would both become "
            f"{excerpt(shared[0].as_py())}: write CSV or Parquet instead"
        )
    rows = max(1, _BATCH_CELLS // vectors.shape[1])
    with (
        replacing(path) as partial,
        io.TextIOWrapper(
            pa.output_stream(partial, format_of(path)[1]), "utf-8", newline="\n"
        ) as file,
    ):
        print(*vectors.shape, file=file)
        for first in range(0, len(vectors), rows):
            part = slice(first, first + rows)
            for word, vector in zip(words[part].to_pylist(), vectors[part].tolist(), strict=True):
                print(word, " ".join(map(repr, vector)), file=file)
