"""From ids to node numbers, by way of the database's table `nodes`."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch

from fmgnn_fast.app.files import room
from fmgnn_fast.app.files.ambiguities import LOOKS
from fmgnn_fast.app.files.names import excerpt
from fmgnn_fast.app.files.tables import Database, Table, first_row, literal, read_share
from fmgnn_fast.app.processes.division import ALONE, Division


def add(database: Database, ids: pa.Array, places: np.ndarray) -> None:
    room.make_for_ids(database, len(ids), ids.nbytes)
    database.register("added", pa.table({"id": ids, "place": places}))
    database.execute("INSERT INTO nodes FROM added")


def unlisted(table: Table, columns: Sequence[int], among: str = "true") -> pa.LargeStringArray:
    """Returns the ids that `nodes` lacks, by length and then by text, so that numbers ascend.

    `among` is SQL for the rows of `nodes` that count.
    """
    cells = ", ".join(map(table.id, columns))
    query = f"""
        SELECT id FROM (SELECT DISTINCT unnest([{cells}]) AS id FROM {table.rows})
        ANTI JOIN (FROM nodes WHERE {among}) USING (id)
        WHERE id IS NOT NULL ORDER BY length(id), id"""
    parts = [batch["id"].cast(pa.large_string()) for batch in table.batches(query, 1)]
    return pa.chunked_array(parts, pa.large_string()).combine_chunks()


def look_up(
    table: Table,
    columns: Sequence[int],
    listed_in: str,
    weight: int | None = None,
    users: int | None = None,
    division: Division = ALONE,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The node numbers `[columns, rows]`, in the file's order, and the weights.

    With a number of `users`, the first column's ids are among those, and the second's are not. With
    a division, only this process's share of the rows is looked up.
    """
    joins = " ".join(
        f"LEFT JOIN nodes n{i} ON n{i}.id = {table.id(i)}"
        + ("" if users is None else f" AND n{i}.place {side} {users}")
        for i, side in zip(columns, ("<", ">="), strict=False)
    )
    fields = [f"n{i}.place AS p{i}" for i in columns]
    if weight is not None:  # an edge must not be lost by rounding its weight to 0
        rounded, exact = (table.number(f"c{weight}", kind) for kind in ("FLOAT", "DOUBLE"))
        fields.append(f"if({rounded} != 0 OR {exact} = 0, {rounded}, NULL) AS weight")

    def read(share: Division) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        no_weights = np.empty(0, np.float32)
        yield np.empty(0, np.int64), np.empty((len(columns), 0), np.int32), no_weights
        for batch in table.scan(", ".join(fields), joins, division=share):
            found = {i: batch[f"p{i}"] for i in columns}
            if unknown := [
                (first_row(batch, p.is_null()), i) for i, p in found.items() if p.null_count
            ]:
                raise _unknown_id(table, *min(unknown), listed_in)
            places = np.stack([part.to_numpy() for part in found.values()])
            weights = no_weights if weight is None else _weights(table, batch, weight)
            yield batch["row"].to_numpy().copy(), places, weights

    rows, places, weights = zip(*read_share(read, division), strict=True)
    # A join keeps no promise of order, but nearly keeps the order, which this sort is fast on.
    order = np.argsort(np.concatenate(rows), kind="stable")
    del rows
    ends = np.concatenate(places, 1).take(order, 1)
    return ends, None if weight is None else np.concatenate(weights)[order]


def occurring(ends: np.ndarray, count: int, division: Division) -> np.ndarray:
    """`[columns, count]`: which numbers are in each column of `ends`, in any process's share."""
    marks = np.zeros((len(ends), count), np.uint8)
    for row, numbers in zip(marks, ends, strict=True):
        row[numbers] = 1
    return division.total(torch.from_numpy(marks), "max").numpy().view(bool)


def _weights(table: Table, batch: pa.RecordBatch, column: int) -> np.ndarray:
    weights = batch["weight"].to_numpy(zero_copy_only=False).copy()
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        wanted = "a number of 0 or more within float32's range"
        raise table.not_a_number(first_row(batch, bad), column, wanted)
    return weights


def _unknown_id(table: Table, row: int, column: int, listed_in: str) -> ValueError:
    value, advice = table.cell(row, column), ""
    if not value:
        cause = f"the id in column {table.name(column)} is empty or missing"
        return table.error(row, f"{cause}. If that row is a title or a note, begin it with '# '")
    query = f"SELECT min(id) FROM nodes WHERE {LOOKS.format('id')} = {LOOKS.format(literal(value))}"
    if (alike := table.fetch(query)[0][0]) == value:
        advice = ", on that side. A source must be a user, and a target an item"
    elif alike:
        advice = f". It is written {value[:60]!a}, and only looks like {alike[:60]!a}"
    elif value.startswith("#"):
        advice = ". --comments or --no-comments says what # means"
    elif table.dialect.encoding != "utf-8" and not value.isascii():
        advice = ". If the files differ in encoding, see --dialect"
    return table.error(row, f"the id {excerpt(value)} is not in {listed_in}{advice}")
