"""The options that say how to read a user's files, as one group that the commands share."""

import re
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated, Any

import typer

from fmgnn_fast.app.cli._common import split_names
from fmgnn_fast.app.files.layout import ALIGNED, FILES, Dialect, Layout

_column = partial(typer.Option, rich_help_panel="Columns, by name or by number from 1")
_text = partial(typer.Option, rich_help_panel="How text files are written")
_cells = partial(typer.Option, rich_help_panel="What the cells of --nodes mean")

_SWITCHES = ("header", "comments", "quotes", "decimal_comma", "exact_ids")
_PER_FILE = re.compile(
    rf"({'|'.join(FILES)})\.(?:(delimiter|encoding)=(.+)"
    r"|(header|comments|quotes|decimal-comma)=(yes|no|true|false))"
)
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}

Id = Annotated[
    str | None, _column(help="The column of the ids in --nodes.", show_default="the first")
]
GraphColumn = Annotated[
    str | None,
    _column(
        help="For whole graphs, the column that says which graph a row belongs to.",
        show_default="the one named graph",
    ),
]
Relation = Annotated[
    str | None,
    _column(
        help="The column of the relations in --triples. --source and --target are those of the "
        "heads and the tails.",
        show_default="the one named relation or predicate, else the second",
    ),
]


@dataclass(frozen=True)
class _Options:
    def given(self) -> list[str]:
        """The options that the user set to something other than their default."""
        return [f.name for f in fields(self) if getattr(self, f.name) not in (f.default, [])]


@dataclass(frozen=True)
class FileOptions(_Options):
    source: Annotated[
        str | None,
        _column(
            help="The column of the node that an edge starts from.",
            show_default="the one named source, src or from, else the first",
        ),
    ] = None
    target: Annotated[
        str | None,
        _column(
            help="The column of the node that an edge leads to.",
            show_default="the one named target, dst or to, else the second",
        ),
    ] = None
    weight: Annotated[
        str | None,
        _column(help="The column of the edges' weights. Without it, every edge weighs 1."),
    ] = None
    delimiter: Annotated[
        str | None,
        _text(
            help="What separates the cells, such as ';', tab, space, or spaces for aligned "
            "columns. By default, and in a file that lacks it, it is found from the first rows."
        ),
    ] = None
    header: Annotated[
        bool | None,
        _text(help="Say whether the first row of the edges names the columns, if that is unclear."),
    ] = None
    comments: Annotated[
        bool | None,
        _text(
            help="Skip every row that begins with # or %, or read them all as data. By default a "
            "row is skipped if a space follows that mark."
        ),
    ] = None
    quotes: Annotated[
        bool | None,
        _text(
            help='Let double quotes enclose a cell, even over several lines, or read " as an '
            "ordinary character. By default quotes enclose cells."
        ),
    ] = None
    decimal_comma: Annotated[
        bool, _text("--decimal-comma", help="Read numbers with a decimal comma: 1,5 is 1.5.")
    ] = False
    encoding: Annotated[
        str, _text(help="The encoding of the text, such as utf-8, utf-16 or cp1252 (Windows).")
    ] = "utf-8"
    exact_ids: Annotated[
        bool,
        _text(
            "--exact-ids",
            help="Take each id as it is written, even 2.0 beside 2, or NA among numbers.",
        ),
    ] = False
    dialect: Annotated[
        list[str] | None,
        _text(
            metavar="FILE.OPTION=VALUE",
            help="Set one of the options above for one file alone, as in nodes.encoding=cp1252 or "
            "pairs.header=no. FILE is the name of the file's option. This option can be repeated.",
        ),
    ] = None

    def as_layout(self, saved: Layout, id: str | None = None) -> Layout:
        """A model's columns, with those that the user named in their place."""
        named = {"source": self.source, "target": self.target, "weight": self.weight, "id": id}
        given: dict[str, Any] = {key: name for key, name in named.items() if name is not None}
        remembered = {key: name for key, name in saved.remembered.items() if key not in given}
        return replace(saved, **given, remembered=remembered)

    def as_triple_columns(self, relation: str | None) -> tuple[str | None, str | None, str | None]:
        if self.weight:
            raise ValueError("triples have no weights: leave out --weight")
        return self.source, relation, self.target

    def as_dialect(self) -> Dialect:
        per_file: dict[str, dict[str, Any]] = {}
        for setting in self.dialect or ():
            if not (match := _PER_FILE.fullmatch(setting)):
                raise ValueError(
                    f"--dialect takes FILE.OPTION=VALUE, got {setting!r}. FILE is one of "
                    f"{', '.join(FILES)}. OPTION is delimiter or encoding, or one of header, "
                    "comments, quotes and decimal-comma, which are yes or no"
                )
            file, option, text, switch, answer = match.groups()
            value = _CHECKED[option](text) if option else answer in ("yes", "true")
            per_file.setdefault(file, {})[option or switch.replace("-", "_")] = value
        switches = {name: getattr(self, name) for name in _SWITCHES}
        delimiter = _delimiter(self.delimiter) if self.delimiter else None
        return Dialect(delimiter, **switches, encoding=_encoding(self.encoding), per_file=per_file)


@dataclass(frozen=True)
class CellOptions(_Options):
    """The options that only training takes, since a model remembers how to encode its columns."""

    categories: Annotated[
        list[str] | None,
        _cells(
            metavar="COLUMNS",
            help="These are categories or classes, even if they hold numbers.",
        ),
    ] = None
    numbers: Annotated[
        list[str] | None,
        _cells(
            metavar="COLUMNS",
            help="These are numbers, even as 007, as text, or as labels from 1 to 5.",
        ),
    ] = None
    tags: Annotated[
        list[str] | None,
        _cells(metavar="COLUMNS", help="These labels are lists of tags, as in a;b or [a, b]."),
    ] = None
    day_first: Annotated[
        bool | None,
        _cells("--day-first/--month-first", help="Say how to read a date such as 1/2/2024."),
    ] = None
    unlabeled: Annotated[
        list[str] | None,
        _cells(metavar="LABEL", help="This label, such as -1, means none. It can be repeated."),
    ] = None
    exact_labels: Annotated[
        bool,
        _cells(
            "--exact-labels",
            help="Take each label for a class as it is written, even -1, NA, or A beside a.",
        ),
    ] = False

    def as_layout(self, layout: Layout) -> Layout:
        kinds = {"category": self.categories, "number": self.numbers, "tags": self.tags}
        return replace(
            layout,
            kinds={
                name: kind for kind, names in kinds.items() for name in split_names(*names or ())
            },
            day_first=self.day_first,
            unlabeled=self.unlabeled or (),
            exact_labels=self.exact_labels,
        )


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, UnicodeError):
        raise ValueError(f"there is no encoding {name!r}: try utf-8, utf-16 or cp1252") from None
    return name


def _delimiter(text: str) -> str:
    text = _DELIMITER_NAMES.get(text, text)
    if text != ALIGNED and (len(text.encode(errors="replace")) > 4 or set(text) & set('"\r\n')):
        raise ValueError(f"a delimiter is tab, space, spaces or up to 4 characters, got {text!r}")
    return text


_CHECKED = {"encoding": _encoding, "delimiter": _delimiter}
