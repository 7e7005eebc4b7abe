"""From a table's columns to a matrix of features, which is CSR if it is mostly 0."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse
from torch import Tensor

from fmgnn_fast.app.files import spill, survey
from fmgnn_fast.app.files.layout import Encoding, Layout
from fmgnn_fast.app.files.matrices import is_mostly_zero, to_tensor
from fmgnn_fast.app.files.names import category, excerpt
from fmgnn_fast.app.files.survey import ADVICE, WANTED, Survey
from fmgnn_fast.app.files.tables import Table, first_row, is_number, log
from fmgnn_fast.app.processes.division import ALONE, Division

# A column whose values are this many times its range loses 8 of float32's 24 bits to its offset.
_FAR_FROM_ZERO = 256
_TINY = np.finfo(np.float32).smallest_normal
_NUMBER = Encoding("number")


class Features(NamedTuple):
    x: Tensor | None = None
    origin: Tensor | None = None  # as `Dataset.x_origin`


class FeatureColumns:
    """Reads a table's features. `encodings` has the usable columns, and how each is encoded.

    The encodings are those of a saved model, or else they are learned from the table.
    """

    def __init__(self, table: Table, columns: Sequence[int], layout: Layout) -> None:
        self._table, self._is_saved = table, layout.encodings is not None
        self.encodings = list(
            zip(columns, layout.encodings or [_NUMBER] * len(columns), strict=True)
        )
        self._kinds = {table.column(name): kind for name, kind in layout.kinds.items()}
        self._day_first = layout.day_first
        if unused := [column for column in self._kinds if column not in columns]:
            raise ValueError(
                "--categories and --numbers name features or labels, and "
                f"{table.listed(unused)} is none"
            )
        survey.add_functions(table.database)
        # Most tables are all numbers. Only a column that shows something else is surveyed.
        self._surveyed: set[int] = set()
        if not self._is_saved:
            doubtful = _doubtful(table, columns).union(self._kinds)
            self._learn([i for i in columns if i in doubtful])

    @property
    def columns(self) -> list[int]:
        return [column for column, _ in self.encodings]

    def read(self, division: Division = ALONE) -> Features:
        """Goes through all the rows, and keeps this process's share."""
        if not self.encodings:
            return Features()
        scan = _Scan(self._table, self.encodings)
        x, gaps = scan.matrix(division), scan.columns_with_gaps()
        if scan.too_small and not self._is_saved:
            raise ValueError(
                f"all values in column {self._table.name(scan.too_small[0])} of {self._table.path} "
                f"are below {_TINY:.0e}, which float32 cannot hold: scale them up, or "
                "name the other columns in --features"
            )
        if self._is_saved:
            for column, found in survey.survey(self._table, [*gaps]).items():
                found.check(self._table, column, gaps[column].kind, bool(gaps[column].means))
            for column, counts in scan.unknown.items():
                log.warning(
                    f"Warning: in {self._table.path}, {counts.total():,} cells of column "
                    f"{self._table.name(column)} are in none of the model's categories, since "
                    f"training met them seldom or never. Distinct values: {len(counts):,}, as "
                    + ", ".join(excerpt(text) for text, _ in counts.most_common(5))
                )
        elif late := [column for column in gaps if column not in self._surveyed]:
            self._learn(late)
            return self.read(division)
        else:
            self.encodings = scan.with_means()
            self._report()
        if scan.has_gaps:
            _fill(x, scan.stand_ins(self.encodings))
        return Features(x, torch.from_numpy(scan.origin) if scan.origin.any() else None)

    def _learn(self, columns: list[int]) -> None:
        table, left_out = self._table, defaultdict[str, list[int]](list)
        lists = [i for i in columns if i not in self._kinds and survey.holds_lists(table, i)]
        found = {i: survey.list_encoding(table, i) for i in lists}
        for column, cells in survey.survey(table, [i for i in columns if i not in found]).items():
            kind = self._kinds.get(column) or self._order_of_dates(column, cells)
            found[column] = encoding = cells.encoding(kind, column in table.texts)
            if isinstance(encoding, Encoding) and encoding.kind in WANTED:
                cells.check(table, column, encoding.kind, allows_missing=True)
        self._surveyed.update(columns)
        before, self.encodings = self.encodings, []
        for column, usual in before:
            if isinstance(outcome := found.get(column, usual), str):
                left_out[outcome].append(column)
            else:
                self.encodings.append((column, outcome))
        for reason, unfit in left_out.items():
            log.warning(f"Warning: left out of {table.path} as {reason}: {table.listed(unfit)}")

    def _order_of_dates(self, column: int, cells: Survey) -> str | None:
        """Returns `day_first` or `month_first` for a column of such dates, and otherwise None.

        Where the dates do not show their order, as 1/2/2024 does not, the user must say it.
        """
        kinds = cells.fitting()
        if not cells.filled or kinds[:1] not in (["day_first"], ["month_first"]):
            return None
        has_short_year = not re.search(r"\d{4}", cells.values[0])  # which may come first, too
        if self._day_first is None and "day_first" in kinds and (kinds[1:] or has_short_year):
            raise ValueError(
                f"in {self._table.path}, dates such as {excerpt(cells.values[0])} in column "
                f"{self._table.name(column)} do not show their order. Pass --day-first or "
                "--month-first, or write them as 2024-01-31. For codes, see --categories"
            )
        return kinds[-1 if self._day_first is False else 0]

    def _report(self) -> None:
        groups = defaultdict[str, list[int]](list)
        for column, encoding in self.encodings:
            if encoding.kind != "number":
                groups[encoding.kind].append(column)
            if encoding.marks_missing:
                groups["with missing values"].append(column)
        if groups:
            listed = "; ".join(f"{kind} = {self._table.listed(of)}" for kind, of in groups.items())
            log.info(f"Encoding {self._table.path}: {listed}")


class _Scan:
    """One pass over the rows, which makes the matrix of the features.

    Its columns are the single numbers, the vectors, the marks of missing values, and the
    categories.
    """

    def __init__(self, table: Table, encodings: list[tuple[int, Encoding]]) -> None:
        self._table, self._encodings = table, encodings
        self._singles = [(i, each) for i, each in encodings if each.kind in WANTED]
        self._vectors = [(i, each) for i, each in encodings if each.kind == "vector"]
        self._categories = [(i, each) for i, each in encodings if each.kind == "category"]
        self._numeric = self._singles + self._vectors
        lengths = [each.length for _, each in self._numeric]
        self._starts = np.cumsum([0, *lengths])
        self._marked = self._starts[:-1][[each.marks_missing for _, each in self._numeric]]
        self._sums, self._gaps = np.zeros((2, self._starts[-1]))
        self._rows = 0
        self.too_small: list[int] = []  # the columns that float32 would round to 0
        self.unknown = defaultdict[int, Counter[str]](Counter)  # the texts of no category
        one_hot = sum(len(each.categories) for _, each in self._categories)
        self.origin = np.zeros(self._starts[-1] + len(self._marked) + one_hot)
        # Even float64 would round a time in nanoseconds, so SQL subtracts the first as an integer.
        self._bases = np.zeros(self._starts[-1])
        for place, (column, _) in enumerate(self._singles):
            if re.fullmatch(r"-?\d{16,30}", first := table.head[0].cells[column]):
                self._bases[place] = self.origin[place] = float(first)

    @property
    def has_gaps(self) -> bool:
        return bool(self._gaps.any())

    def matrix(self, division: Division) -> Tensor:
        """Returns a share of the features in float32, less `origin`, with NaN for a gap."""
        slices = self._slices()
        first = next(slices)
        own = _own_rows(chain([first], slices), division)
        if not is_mostly_zero(torch.from_numpy(first)):
            return spill.collect(own)
        return to_tensor(sparse.vstack([*map(_as_csr, own)], "csr"))

    def columns_with_gaps(self) -> dict[int, Encoding]:
        return dict(self._singles[i] for i in np.flatnonzero(self._gaps[: len(self._singles)]))

    def with_means(self) -> list[tuple[int, Encoding]]:
        of_all = self._bases + self._sums / np.maximum(self._rows - self._gaps, 1)
        means = np.split(of_all, self._starts[1:-1])
        own = {
            column: mean.tolist() for (column, _), mean in zip(self._numeric, means, strict=False)
        }
        return [(i, replace(each, means=own.get(i, ()))) for i, each in self._encodings]

    def stand_ins(self, encodings: list[tuple[int, Encoding]]) -> np.ndarray:
        """For each column of the matrix, what takes the place of a missing value."""
        known = dict(encodings)
        means = [*chain.from_iterable(known[column].means for column, _ in self._numeric)]
        return np.pad(means, (0, len(self.origin) - len(means))) - self.origin

    def _slices(self) -> Iterator[np.ndarray]:
        largest = np.zeros(self._starts[-1])
        for rows, x, others in self._batches():
            is_gap, sizes = np.isnan(x), np.abs(x)
            largest = np.fmax(largest, np.fmax.reduce(sizes))
            if (is_huge := sizes > np.finfo(np.float32).max).any():
                place, at = np.argwhere(is_huge)[0]
                column = self._column_at(at)
                raise self._table.not_a_number(int(rows[place]), column, "a number", ADVICE)
            if not self._rows:
                first = x[(~is_gap).argmax(0), np.arange(x.shape[1])]
                spread = np.fmax.reduce(x) - np.fmin.reduce(x)
                is_far = (
                    (_FAR_FROM_ZERO * spread < np.abs(first)) & (first != 1) & (self._bases == 0)
                )
                self.origin[np.flatnonzero(is_far)] = first[is_far]
                # One outlier in a later file must not round the other rows of its column.
                means = [m for _, each in self._numeric for m in each.means or [0] * each.length]
                is_near = (_FAR_FROM_ZERO * np.abs(x - means) < np.abs(means)).mean(0) > 0.5
                chosen = np.flatnonzero(is_near & ~is_far & (np.abs(means) > _FAR_FROM_ZERO))
                self.origin[chosen] = np.take(means, chosen)
            self._rows += len(x)
            self._sums += x.sum(0, where=~is_gap) if is_gap.any() else x.sum(0)
            self._gaps += np.count_nonzero(is_gap, 0) if is_gap.any() else 0
            out = np.empty((len(x), len(self.origin)), np.float32)
            np.subtract(x, self.origin[: x.shape[1]] - self._bases, out=out[:, : x.shape[1]])
            out[:, x.shape[1] :] = np.hstack([is_gap[:, self._marked], *others])
            yield out
        # Tiny values, such as p-values, are fine beside ordinary ones.
        places = np.flatnonzero((largest > 0) & (largest < _TINY)).tolist()
        self.too_small = [*map(self._column_at, places)]

    def _column_at(self, place: int) -> int:
        return self._numeric[np.searchsorted(self._starts, place, "right") - 1][0]

    def _batches(self) -> Iterator[tuple[np.ndarray, np.ndarray, list[np.ndarray]]]:
        """Yields for each batch its row numbers, its values in float64, and its one-hot blocks."""
        table = self._table
        singles = ", ".join(
            f"({table.number(f'c{i}', 'HUGEINT')} - {int(base)})::DOUBLE"
            if base
            else survey.as_number(table, f"c{i}", each.kind)
            for (i, each), base in zip(self._singles, self._bases, strict=False)
        )
        fields = [f"[{singles}]::DOUBLE[] AS x"]
        fields += [f"coalesce({table.text(i)}, '') AS f{i}" for i, _ in self._categories]
        fields += [
            f"coalesce({survey.as_list(table, i)}, if(c{i} IS NULL, [], ['inf'::DOUBLE])) AS f{i}"
            for i, _ in self._vectors
        ]
        for batch in table.scan(", ".join(fields), cells=2 + 2 * len(self.origin)):
            x = batch["x"].flatten().to_numpy(zero_copy_only=False).reshape(len(batch), -1)
            vectors = [self._vector(batch, i, each.length) for i, each in self._vectors]
            one_hot = [self._one_hot(batch, i, each.categories) for i, each in self._categories]
            yield batch["row"].to_numpy(), np.hstack([x, *vectors]) if vectors else x, one_hot

    def _one_hot(self, batch: pa.RecordBatch, column: int, known: Sequence[str]) -> np.ndarray:
        """Matches cells to categories, by exact spelling first: `Red` may be beside `red`."""
        exact = {text: place for place, text in enumerate(known)}
        alike = {category(text): place for text, place in reversed(exact.items())}
        cells = batch[f"f{column}"].dictionary_encode()
        texts, codes = cells.dictionary.to_pylist(), cells.indices.to_numpy()
        places = np.array([exact.get(text, alike.get(category(text), -1)) for text in texts])
        for code, count in Counter(codes[places[codes] < 0].tolist()).items():
            self.unknown[column][texts[code]] += count
        return places[codes, None] == np.arange(len(known))

    def _vector(self, batch: pa.RecordBatch, column: int, length: int) -> np.ndarray:
        lengths = pc.list_value_length(cells := batch[f"f{column}"]).to_numpy()
        if (is_wrong := (lengths != length) & (lengths > 0)).any():
            cause = f"column {self._table.name(column)} is not a list of {length:,} numbers"
            raise self._table.error(first_row(batch, is_wrong), cause)
        rows = np.full((len(batch), length), np.nan)
        rows[lengths > 0] = cells.flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
        return rows


def _doubtful(table: Table, columns: Sequence[int]) -> set[int]:
    """Returns the columns that must be surveyed, since they may not be plain numbers.

    Their first cells are something else, or a later cell with a leading zero shows them to be
    codes.
    """
    found, long = set(table.texts), []
    for column in columns:
        cells = [row.cells[column] for row in table.head]
        if not all(is_number(cell) and not re.search(r",|^0\d", cell) for cell in cells):
            found.add(column)
        elif table.file and all(cell.isdecimal() and len(cell) > 2 for cell in cells):
            long.append(column)
    tests = "".join(f", bool_or(c{i} LIKE '0_%')" for i in long)
    are_padded = table.fetch(f"SELECT 1{tests} FROM {table.rows}")[0][1:] if long else ()
    return found.union(compress(long, are_padded))


def _own_rows(slices: Iterable[np.ndarray], division: Division) -> Iterator[np.ndarray]:
    before = 0
    for rows in slices:
        yield rows[division.own_from(before)]
        before += len(rows)


def _as_csr(rows: np.ndarray) -> sparse.csr_array:
    places = np.flatnonzero(rows != 0)  # several times as fast as SciPy's own conversion
    return sparse.csr_array((rows.ravel()[places], np.divmod(places, rows.shape[1])), rows.shape)


def _fill(x: Tensor, stand_ins: np.ndarray) -> None:
    values = torch.from_numpy(stand_ins).float()
    if x.is_sparse_csr:
        is_gap = x.values().isnan()
        x.values()[is_gap] = values[x.col_indices()[is_gap]]
        return
    for rows in x.split(spill.rows_per_slice(x.shape[1])):
        torch.where(rows.isnan(), values, rows, out=rows)
