"""From a column of labels to classes, numbers or tags."""

import math
import re
import shlex
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files import tag_lists
from fmgnn_fast.app.files.label import LARGEST_NUMBER, Label
from fmgnn_fast.app.files.layout import Layout
from fmgnn_fast.app.files.names import MISSING, NO_LABEL, category, excerpt
from fmgnn_fast.app.files.tables import Table, is_number, log

_MEANS_NO_LABEL = {*MISSING, "unknown", "unlabeled", "unlabelled"}
_ALSO_NAMES = {"na", "none", "-", "unknown"}  # classes, if empty cells already say "no label"
_MANY, _MOST_JUDGED = 20, 100_000
_KINDS = {"category": "classes", "number": "numbers", "tags": "tags"}  # by their name in a layout
_AMOUNT = r"[-+$€£¥ ]*\d[\d.,' ]*( ?([%$€£¥]|[a-z]{1,3}))?"  # a number, perhaps with a unit
_UNIT = "[$€£¥%]"
_PLAIN = r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?"
_SEVERAL_NUMBERS = r"(?!\d{1,3}(,\d{3})+$)\d+(,\d+){2,}"  # 3,14,15 but not 3,141,592
_WHOLE = r"-?\d+([.,]0+)?"
_NAME_OF_CODES = r"(?i:(^|[ _.-])(zip|post(al)?|plz|fips|id)[ _.-]?(code)?$|code$)|[a-z]I[dD]$"
_MEANS_NO_TAGS = {"none", "-"}  # if empty cells already say "no label"


def read_label(table: Table, column: int, layout: Layout) -> Label:
    """Reads a column as the kind that the user gave it, or else as the one that its cells show."""
    name = table.name(column)
    where = f"column {name} of {table.path}"
    given = {table.column(key): _KINDS[kind] for key, kind in layout.kinds.items()}
    kind = given.get(column, "classes" if layout.exact_labels else None)
    if table.types[column].endswith("]") and kind in (None, "tags"):
        return tag_lists.from_lists(name, _cells(table, f"c{column}::TEXT[]"), where)
    cells = _cells(table, table.unguarded(column))
    found, unlabeled = pc.value_counts(cells.drop_null()), {*map(category, layout.unlabeled)}

    def counts(most: int | None = None) -> dict[str, int]:
        pairs = zip(*(field.to_pylist() for field in found[:most].flatten()), strict=True)
        return {text: count for text, count in pairs if category(text) not in unlabeled}

    kind = kind or _kind_of(counts(_MOST_JUDGED), name, where)
    if kind == "numbers":
        return Label(name, kind, _numbers(table, column, cells, unlabeled, column in given))
    if kind == "tags":
        texts = [text for text in counts() if category(text) not in MISSING]
        empty = [t for t in counts() if category(t) in _MEANS_NO_TAGS] if cells.null_count else []
        places = pc.index_in(cells, pa.array(texts + empty, pa.string()))
        return tag_lists.from_texts(name, texts, len(empty), places, where)
    y, names = _classes(cells, counts(), layout.exact_labels)
    if not layout.exact_labels and (doubt := _marker_among(names, y)):
        raise _doubtful(where, doubt)
    if column not in given and (hint := _other_reading(names)):
        log.info(
            f"The {len(names):,} values in {where} are taken for classes. If they are {hint} "
            f"{shlex.quote(name)}"
        )
    return Label(name, kind, y, names)


def _cells(table: Table, field: str) -> pa.Array:
    return pa.concat_arrays([batch["cell"] for batch in table.scan(f"{field} AS cell")])


def _kind_of(counts: Mapping[str, int], name: str, where: str) -> str:
    """Finds the kind from how often each text occurs."""
    texts = sorted(text for text in counts if category(text) not in MISSING)
    keys, rows = sorted({*map(category, texts)}), sum(counts.values())
    numbers = [key for key in keys if is_number(key)]
    has_lists = any(re.fullmatch(_SEVERAL_NUMBERS, number) for number in numbers)
    or_classes = f"and for classes --categories {shlex.quote(name)}"
    if not has_lists and 2 * len(numbers) <= len(keys) and _look_like_amounts(keys, rows):
        return "numbers"
    if not has_lists and 2 * len(numbers) > len(keys) and _look_continuous(numbers, rows):
        if sign := _sign_of_codes(numbers, rows, name):
            advice = f"For numbers pass --numbers {shlex.quote(name)}, {or_classes}"
            raise _doubtful(where, f"the labels look like numbers, but {sign}. {advice}")
        return "numbers"
    if texts and tag_lists.are_surely_lists(texts):
        return "tags"
    if (example := tag_lists.shared_tags(texts)) and tag_lists.may_be_names(texts):
        cause = f"labels such as {excerpt(example)} could be one class or several tags"
        raise _doubtful(where, f"{cause}. For tags pass --tags {shlex.quote(name)}, {or_classes}")
    return "tags" if example else "classes"


def _look_like_amounts(keys: list[str], rows: int) -> bool:
    """Whether these are mostly numbers with a unit, and too many to be classes such as `12a`."""
    amounts = sum(bool(re.fullmatch(_AMOUNT, key)) for key in keys)
    least = rows**0.5 if any(re.search(_UNIT, key) for key in keys) else rows / 5
    return 2 * amounts > len(keys) > max(_MANY, least)


def _look_continuous(numbers: list[str], rows: int) -> bool:
    """Whether these are several fractions, or many rare integers that do not number classes."""
    if not all(re.fullmatch(_WHOLE, number) for number in numbers):
        return len(numbers) > _MANY / 4
    are_classes = _count_up(numbers) and rows >= 2 * len(numbers)
    return len(numbers) > max(_MANY, rows**0.5) and not are_classes


def _count_up(numbers: list[str]) -> bool:
    return {*numbers} <= {*map(str, range(len(numbers) + 1))}


def _sign_of_codes(numbers: list[str], rows: int, name: str) -> str | None:
    """Says why these may be codes, such as postal ones, whose sizes mean nothing."""
    if padded := [number for number in numbers if re.fullmatch(r"0\d+", number)]:
        return f"{excerpt(padded[0])} like a code"
    codes = sorted(int(number) for number in numbers if re.fullmatch(r"\d{1,18}", number))
    if 2 * len(codes) <= len(numbers) or not all(re.fullmatch(_WHOLE, n) for n in numbers):
        return None
    if re.search(_NAME_OF_CODES, name):
        return "the column is named as codes are"
    if _count_up(numbers):
        return "they count up as classes do"
    # Amounts that repeat, such as years or rounded prices, fill most steps of their range.
    steps = (codes[-1] - codes[0]) // (math.gcd(*(code - codes[0] for code in codes)) or 1)
    has_one_length = len(str(codes[0])) == len(str(codes[-1]))
    if has_one_length and rows >= 3 * len(codes) and steps >= 5 * len(codes):
        return "they have one length and repeat, as codes do"
    return None


def _other_reading(classes: list[str]) -> str | None:
    """Says what else these classes may be, and the flag for that."""
    if len(classes) > 2 and all(map(is_number, classes)):
        return "amounts, such as ratings or counts, pass --numbers"
    words = {word for text in classes[:_MOST_JUDGED] for word in text.split()}
    if min(len(classes), _MOST_JUDGED) > max(_MANY, 2 * len(words)):
        return "tags with spaces between them, pass --tags"
    return None


def _numbers(
    table: Table, column: int, cells: pa.Array, unlabeled: set[str], is_declared: bool
) -> np.ndarray:
    parsed = pa.Table.from_batches(table.scan(f"{table.number(table.unguarded(column))} AS value"))
    values = parsed["value"].to_numpy().astype(float)
    is_text = np.isnan(values)
    values[is_text] = _amounts(cells.filter(is_text), table.dialect.decimal_comma)
    is_unfit = ~(np.abs(values) < LARGEST_NUMBER)
    for text in cells.filter(is_unfit).drop_null().unique().to_pylist():
        if category(text) not in {*_MEANS_NO_LABEL, *unlabeled}:
            place = pc.index(cells, text).as_py()
            advice = f"If it means no label, pass --unlabeled={shlex.quote(text[:60])}"
            if re.search(rf"\d.*\d|{_UNIT}", text):
                advice = "Write all in one unit, and with no mark between the thousands"
            advice = f". {advice}. For classes or tags, name the column in --categories or --tags"
            wanted = "a number" if np.isnan(values[place]) else "a number below 1e140"
            raise table.not_a_number(parsed["row"][place].as_py(), column, wanted, advice)
    markers = [float(key.replace(",", ".")) for key in unlabeled if re.fullmatch(_PLAIN, key)]
    values[is_unfit | np.isin(values, markers)] = np.nan
    negative = np.unique(values[values < 0])
    if not is_declared and len(negative) == 1 and re.fullmatch("-1|-9+", f"{negative[0]:.15g}"):
        raise ValueError(
            f"in column {table.name(column)} of {table.path}, the only negative label is "
            f"{negative[0]:.15g}, which may mean that there is none. If so, pass "
            f"--unlabeled={negative[0]:.15g}. If it is a value, name the column in --numbers"
        )
    return values


def _amounts(cells: pa.Array, has_decimal_comma: bool) -> np.ndarray:
    """Reads amounts such as `$1,200.50` or `12 %`, if all have one unit. Any other cell is NaN.

    A lone `1,200` may have a decimal comma, so some cell must show that the mark is for thousands.
    """
    point, mark = (",", r"\.") if has_decimal_comma else (r"\.", ",")
    units = pc.extract_regex(cells, f"(?P<unit>{_UNIT})").flatten()[0].drop_null().unique()
    bare = pc.replace_substring_regex(cells, rf"^\s*(-?)\s*{_UNIT}\s*|\s*{_UNIT}?\s*$", r"\1")
    has_thousands = pc.any(pc.match_substring_regex(cells, rf"{mark}\d{{3}}[.,]|[$£]")).as_py()
    whole = rf"(\d+|\d{{1,3}}({mark}\d{{3}})+)" if has_thousands else r"\d+"
    is_amount = pc.match_substring_regex(bare, rf"^-?{whole}({point}\d+)?$")
    plain = pc.replace_substring(pc.replace_substring_regex(bare, mark, ""), ",", ".")
    found = pc.if_else(pc.and_(is_amount, len(units) < 2), plain, None).cast(pa.float64())
    return found.to_numpy(zero_copy_only=False)


def _classes(
    cells: pa.Array, counts: Mapping[str, int], is_exact: bool
) -> tuple[np.ndarray, list[str]]:
    """Each row's class, and the classes' names. A class is named by its commonest spelling."""
    key, texts = str if is_exact else category, sorted(counts, key=lambda t: (counts[t], t))
    labels = sorted({key(text): text for text in texts}.values())
    classes = {key(label): number for number, label in enumerate(labels)}
    places = pc.index_in(cells, pa.array(texts, pa.string())).fill_null(len(texts))
    y = np.array([*(classes[key(text)] for text in texts), NO_LABEL], np.int64)[places.to_numpy()]
    return y, labels


def _marker_among(labels: list[str], y: np.ndarray) -> str | None:
    """Names a class that may stand for no label, if there is one."""
    keys, sizes = [*map(category, labels)], np.bincount(y[y >= 0])
    negative = [key for key in keys if is_number(key) and key.startswith("-")]
    markers = _MEANS_NO_LABEL.union(negative if len(negative) == 1 else ())
    if sizes.sum() < len(y):
        markers -= _ALSO_NAMES | ({"-1"} if {*keys} == {"-1", "0", "1"} else set())
    # Of two labels, as -1 and 1, both are classes, or there would be nothing to tell apart.
    for label, key, size in zip(labels, keys, sizes, strict=True):
        if key in markers and len(keys) > 2:
            return (
                f"the label {excerpt(label)}, in {size:,} of {len(y):,} rows, may mean that a node "
                f"has no label. If so, pass --unlabeled={shlex.quote(label)}"
            )
    return None


def _doubtful(where: str, doubt: str) -> ValueError:
    return ValueError(f"in {where}, {doubt}. To take each label for a class, pass --exact-labels")
