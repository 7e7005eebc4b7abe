"""Results as CSV, TSV or Parquet, written whole or not at all."""

import io
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from fmgnn_fast.app.files.id_arrays import with_sides
from fmgnn_fast.app.files.names import FORMULA, excerpt
from fmgnn_fast.app.files.replacing import replacing
from fmgnn_fast.app.files.tables import connect, is_parquet, literal, log
from fmgnn_fast.app.files.text_file import COMPRESSIONS
from fmgnn_fast.app.processes.division import ALONE, Division

T = TypeVar("T")
Columns = Mapping[str, pa.Array | np.ndarray]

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


def write_table(path: Path, columns: Columns, division: Division = ALONE) -> None:
    """The format follows from the name: `.parquet`, `.tsv`, or else CSV; `.gz` or `.zst` packs it.

    It is written in slices, so the texts of a `DictionaryArray` are never all spelled out at once.
    With a division, each process gives its share of the rows, and the first writes them all.
    """
    _write_in_first(lambda batches: _write_batches(path, batches), columns, division)


def _write_in_first(
    write: Callable[[Iterator[pa.RecordBatch]], None], columns: Columns, division: Division
) -> None:
    batches = _batches(columns, division)

    def write_or_send() -> None:
        try:
            if division.rank == 0:
                write(batches)
        except (OSError, ValueError):
            deque(() if division.is_alone else batches, maxlen=0)  # the others are still sending
            raise
        deque(batches, maxlen=0)

    division.each(write_or_send)


def _batches(columns: Columns, division: Division) -> Iterator[pa.RecordBatch]:
    """Yields the whole table in the first process, in one or more slices."""
    count = int(division.total(torch.tensor(len(next(iter(columns.values()))))))
    rows = division.count * max(1, _BATCH_CELLS // len(columns) // division.count)
    for first in range(0, count or 1, rows):
        own = slice(division.size(first), division.size(first + rows))
        parts = [pa.array(cells[own]) for cells in columns.values()]
        parts = [p.dictionary_decode() if isinstance(p, pa.DictionaryArray) else p for p in parts]
        batch = pa.record_batch(parts, [*columns])
        yield batch if division.is_alone else _in_turns(batch, division)


def _in_turns(own: pa.RecordBatch, division: Division) -> pa.RecordBatch:
    """Gives the first process a row of each process's batch in turn."""
    sent = division.joined_in_first(torch.tensor(np.frombuffer(own.serialize(), np.uint8)))
    if division.rank:
        return own
    messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(sent.numpy()))
    by_rank = pa.Table.from_batches(pa.ipc.read_record_batch(each, own.schema) for each in messages)
    turns = np.argsort(division.owner(np.arange(len(by_rank))), kind="stable")
    ordered = by_rank.take(np.argsort(turns))
    return pa.record_batch([cells.combine_chunks() for cells in ordered.columns], own.schema)


def _write_batches(path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    ending, compression = format_of(path)
    delimiter = "\t" if ending == ".tsv" else ","
    options = f"FORMAT csv, DELIMITER '{delimiter}', COMPRESSION {compression or 'none'}"
    guarded: list[str] = []

    def guard(cells: pa.Array) -> pa.Array:
        if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
            return cells
        is_formula = pc.and_not(
            *(pc.match_substring_regex(cells, f"^{form}") for form in (FORMULA, _SIGNED_NUMBER))
        )
        guarded.extend(cells.filter(is_formula)[:1].to_pylist())
        return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)

    first = next(batches)
    batches = itertools.chain([first], batches)
    if not is_parquet(path):
        names = guard(pa.array(first.schema.names)).to_pylist()
        first = pa.record_batch(first.columns, names)
        batches = (pa.record_batch([*map(guard, each.columns)], names) for each in batches)
    with replacing(path) as partial, connect(is_for_reading=False) as database:
        database.register("results", pa.RecordBatchReader.from_batches(first.schema, batches))
        try:
            chosen = "FORMAT parquet" if is_parquet(path) else options
            database.execute(f"COPY results TO {literal(partial)} ({chosen})")
        except duckdb.IOException as error:
            # The system's words come last, and may be the end of a text within JSON.
            raise OSError(str(error).rpartition(": ")[2].partition('"')[0]) from error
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


def write_vectors(
    path: Path,
    ids: pa.Array,
    vectors: np.ndarray,
    users: int | None = None,
    division: Division = ALONE,
) -> None:
    """Takes all the ids, and this process's share of the vectors."""
    if format_of(path)[0] in WORD2VEC:
        write_word2vec(path, with_sides(ids, users), vectors, division)
        return
    columns = {"id": ids[division.own]}
    if users is not None:
        is_item = (np.arange(len(ids))[division.own] >= users).astype(np.int8)
        columns["side"] = pa.DictionaryArray.from_arrays(is_item, ["user", "item"])
    write_table(path, columns | _by_axis(vectors), division)


def _by_axis(vectors: np.ndarray) -> dict[str, np.ndarray]:
    return {f"e{i}": column for i, column in enumerate(vectors.T)}


def write_word2vec(
    path: Path, ids: pa.Array, vectors: np.ndarray, division: Division = ALONE
) -> None:
    """Writes word2vec's text format. It has no quoting, so white space in an id becomes `_`."""
    words = pc.replace_substring_regex(ids, r"[\s\pZ]", "_")
    counts = pc.value_counts(words)
    if len(shared := counts.field("values").filter(pc.greater(counts.field("counts"), 1))):
        raise ValueError(
            f"word2vec's format allows no space in an id, and two ids would both become "
            f"{excerpt(shared[0].as_py())}: write CSV or Parquet instead"
        )

    def write(batches: Iterator[pa.RecordBatch]) -> None:
        with (
            replacing(path) as partial,
            io.TextIOWrapper(
                pa.output_stream(partial, format_of(path)[1]), "utf-8", newline="\n"
            ) as file,
        ):
            print(len(ids), vectors.shape[1], file=file)
            for own, *axes in (batch.columns for batch in batches):
                for word, vector in zip(
                    own.to_pylist(), np.column_stack(axes).tolist(), strict=True
                ):
                    print(word, " ".join(map(repr, vector)), file=file)

    _write_in_first(write, {"word": words[division.own]} | _by_axis(vectors), division)
