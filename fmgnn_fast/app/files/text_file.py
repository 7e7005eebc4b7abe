"""A text file made ready for DuckDB: decoded, checked to its end, and with its delimiter found."""

import csv
import io
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from fmgnn_fast.app.files import formats
from fmgnn_fast.app.files.layout import ALIGNED, Dialect
from fmgnn_fast.app.files.names import excerpt

# A row that begins so is a comment. `#tag,b` could also be an edge; see `ambiguities`.
COMMENT = r"^\s*[#%]+\s"
HEAD_ROWS = 50
MOST_LINE_BYTES = 32_000_000
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# As in browsers, latin-1 means Windows-1252, which has quotes where latin-1 has control codes.
_CODECS = {"utf-8": "utf-8-sig", "latin-1": "cp1252"}


class TextFile:
    """DuckDB reads `readable`: the file itself, or a plain copy in the folder `scratch`."""

    def __init__(
        self, path: Path, dialect: Dialect, scratch: Path, needs_columns: bool, first_id: int
    ) -> None:
        self.path, self.dialect, self.readable = path, dialect, path
        self._codec = _CODECS.get(dialect.encoding.lower(), dialect.encoding)
        self._copy = Path(tempfile.mkdtemp(dir=scratch), "copy.csv")
        with self._open() as text:
            first = text.readline(MOST_LINE_BYTES)
            text_lines = iter(lambda: text.readline(MOST_LINE_BYTES), "")
            data = (line for line in text_lines if line.lstrip()[:1] not in "#%")
            lines = [line.rstrip("\n") for line in (first, *islice(data, HEAD_ROWS))]
        if "\0" in first:
            raise UnicodeError
        konect = formats.KONECT.match(first)
        self.format, self.has_sides = konect and "KONECT", bool(konect and konect[1] == "bip")
        self.columns: list[str] = []  # if the format names them
        with self._open() as text:
            if converted := formats.convert(path, lines, text, first_id):
                self._take(converted)
                self.has_sides = converted.has_sides
                lines = ["\t"]
        hint = re.fullmatch(r'"?sep=(.)"?\W*', first)  # Excel's
        self.first_row = 2 if hint or konect else 1
        if lines[1:] and (hint or first.lstrip()[:1] in "#%"):
            del lines[0]
        self.delimiter = hint[1] if hint else self._find_delimiter(lines, needs_columns)
        if konect and self.delimiter == "\t" and " " in "".join(lines):
            self.delimiter = ALIGNED
        self.is_aligned = self.delimiter == ALIGNED
        self.delimiter = " " if self.is_aligned else self.delimiter
        self._prepare()
        rows = (cells for _, cells in self._records() if not re.match(COMMENT, f"{cells[0]} "))
        self.width = max(map(len, islice(rows, HEAD_ROWS)), default=2)
        top = next((line for line in lines if self.delimiter in line), "")
        self._top = top.split(self.delimiter)
        # Only a program that quotes all text, as R does, quotes a plain word.
        quotes_all = self.has_quotes and any(re.fullmatch(r'"\w+"', cell) for cell in self._top)
        self.missing = ["", "NA"] if quotes_all else [""]
        # Beside a bare number, quotes mark a text.
        last = re.sub('"[^"]*"', '"', lines[-1]).split(self.delimiter) * self.has_quotes
        has_bare = any(re.fullmatch(r"-?\d[\d.]*", cell) for cell in last)
        self.quoted = {i for i, cell in enumerate(last) if has_bare and cell == '"'}

    def line_of(self, row: int) -> int:
        """The row's number in an editor, where empty lines count too."""
        return next(islice(self._records(), row - 1, None), (row,))[0]

    def check_quotes(self) -> None:
        """Refuses a stray quote, which would join the rows up to the next one into one cell."""
        like_rows, others = [], 0
        for line, cells in self._records(strict=True):
            if len(parts := self.delimiter.join(cells).split("\n")) > 1:
                widths = [part.count(self.delimiter) + 1 for part in parts]
                whole = sum(width in {len(cells), len(self._top)} - {1} for width in widths)
                like_rows += [line] * (2 * whole > len(parts))
                others += 2 * whole <= len(parts)
        if self.dialect.quotes is None and len(like_rows) > others:
            cause = "quotes join lines that each look like a row. If they are one, pass --quotes"
            raise self._quote_error(like_rows[0], cause)

    def _take(self, converted: formats.Converted) -> None:
        if self.dialect.file not in ("edges", "pairs"):
            wanted = "nodes" if self.dialect.file in ("nodes", "only") else "triples"
            raise ValueError(
                f"{self.path} holds edges ({converted.format}), and no table of {wanted}"
            )
        self.readable = self._copy.with_name("edges.tsv")
        with self.readable.open("w", encoding="utf-8", newline="") as plain:
            csv.writer(plain, delimiter="\t", lineterminator="\n").writerows(converted.rows)
        self.format, self.columns, self._codec = converted.format, converted.columns, "utf-8-sig"
        self.dialect = replace(self.dialect, delimiter=None, quotes=None)

    def _find_delimiter(self, lines: list[str], needs_columns: bool) -> str:
        """Returns the mark that is in the most lines. One that the user gave wins a tie."""
        given, file = self.dialect.delimiter, self.dialect.file
        last = lines[-1]
        if self.dialect.quotes is not False:
            lines = [re.sub(r'"[^"]*"', "x", line) for line in lines]
        lines = [re.sub(r"(?<=.)(\[[^][]*\]|\{[^{}]*\})", "x", line) for line in lines]
        marks = [mark for mark in (given, *",;\t|") if mark and mark != ALIGNED]
        counts = {mark: sum(mark in line for line in lines) for mark in marks}
        best, *rivals = (mark for mark in counts if counts[mark] == max(counts.values()))
        if "\t" in rivals and not any(f"{best}\t" in line for line in lines) and best != given:
            best, rivals = "\t", []  # a cell may hold a comma, but hardly a tab
        if best != "\t" and all(re.match(r"\d+ +\d+ ", line) for line in lines):
            rivals.append(" ")
        is_common = 2 * counts[best] > len(lines) or (counts[best] and len(lines[-1].split()) < 2)
        is_forced = file == "only" or "delimiter" in self.dialect.per_file.get(file, {})
        is_spaced = all(1 < line.count(best) == line.count(f"{best} ") for line in lines)
        if given and (is_forced or (given == ALIGNED and (best == "\t" or not is_common))):
            best = given
        elif not is_common:
            # A list of ids may hold names with spaces. A table of features ends in numbers.
            has_numbers = file == "nodes" and re.search(r" [-.\d]\S*\s*$", lines[-1])
            is_table = needs_columns or (has_numbers and all(" " in line for line in lines))
            best = " " if is_table else given or ","
        elif file in ("triples", "valid", "test") and best != given and not rivals and is_spaced:
            best += " "  # as in `cat, eats, ?`
        elif best != given and (rivals or all(f"{best} " in line for line in lines)):
            # Each choice is shown with what it would read, so that none is taken on trust.
            choices = (rivals[0], best) if rivals else (f"{best} ", best)
            shown = (f"--delimiter {m!r} reads {excerpt(last.split(m)[:3])}" for m in choices)
            advice = self.dialect.advice("the right one", "delimiter=MARK")
            raise ValueError(
                f"{self.path} can be split in two ways: {', and '.join(shown)}: {advice}"
            )
        # Two spaces enclose an empty cell only if each line has as many spaces as the header.
        runs = [bool(re.search(r"^ |  |\t", line)) for line in lines]
        is_even = not runs[0] and len({line.count(" ") for line in lines}) == 1
        return ALIGNED if best == " " and any(runs) and not is_even else best

    def _prepare(self) -> None:
        """Scans the whole text, and makes a plain copy if DuckDB could not read it as it is.

        That also verifies a compressed file's checksum, which DuckDB does not do.
        """
        self.has_quotes = self.has_guards = is_joined = False
        with self._open() as text:
            for block in self._blocks(text):
                self.has_quotes |= self.dialect.quotes is not False and '"' in block
                self.has_guards |= "'" in block
                is_joined |= "\ufeff" in block  # the byte-order mark of a second file
            has_mixed_ends = isinstance(text.newlines, tuple)
        is_plain = self._codec == "utf-8-sig" and self.readable.suffix.lower() not in (
            ".bz2",
            ".zst",
        )
        if is_plain and not (is_joined or has_mixed_ends or self.is_aligned):
            return
        cell = re.compile(r'(?:"[^"]*")+|[^ \t]+' if self.has_quotes else r"[^ \t]+")
        with self._open() as text, self._copy.open("w", encoding="utf-8") as plain:
            for block in self._blocks(text):
                lines = block.removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
                if self.is_aligned:
                    lines = [" ".join(cell.findall(line)) for line in lines]
                plain.write("\n".join(lines))
        self.readable, self._codec = self._copy, "utf-8-sig"

    def _open(self) -> io.TextIOWrapper:
        compression = COMPRESSIONS.get(self.readable.suffix.lower())
        return io.TextIOWrapper(pa.input_stream(self.readable.absolute(), compression), self._codec)

    def _blocks(self, text: io.TextIOWrapper) -> Iterator[str]:
        while block := text.read(2**20):
            if len(end := text.readline(MOST_LINE_BYTES)) == MOST_LINE_BYTES:
                raise OSError("Maximum line size")
            yield block + end

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with the line that it begins on."""
        csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_BYTES))
        form: dict[str, Any] = {"delimiter": self.delimiter[0], "strict": strict}
        form["quoting"], line = csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE, 1
        with self._open() as text:
            rows = csv.reader(text, skipinitialspace=self.delimiter != " ", **form)
            try:
                for cells in rows:
                    if cells:
                        yield line, cells
                    line = rows.line_num + 1
            except csv.Error:
                cause = "a cell begins with a quote and does not end with one"
                raise self._quote_error(line, cause) from None

    def _quote_error(self, line: int, cause: str) -> ValueError:
        advice = self.dialect.advice("--no-quotes", "quotes=no")
        return ValueError(f'{self.path}, row {line}: {cause}. If " is just a character, {advice}')
