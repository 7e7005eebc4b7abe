"""A column whose cells are lists of tags: as Parquet's lists, in brackets, or with a separator."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files.label import JSON_LIST, MOST_TAGS, Label
from fmgnn_fast.app.files.names import MISSING, NO_LABEL, category, excerpt
from fmgnn_fast.app.files.tables import is_number

# As JSON, Python, NumPy, Postgres and R write a list.
_IN_BRACKETS = re.compile(r"(?s)\s*(?:\[(.*)\]|\{(.*)\}|c?\((.*)\)|set\(\)|character\(0\))\s*")
_ITEM = re.compile(
    r"""(?:np\.\w+\()?(?:"((?:\\.|[^"])*)"|'((?:\\.|[^'])*)')\)?|([^\s,;|][^,;|]*)"""
)
_SEPARATORS = ";|,"  # a comma may be part of a tag, so it counts only where the others are absent
_MARKS = {"0": 0, "1": 1, "false": 0, "true": 1}
_MANY = 20


def shared_tags(texts: Sequence[str]) -> str | None:
    """Returns a text that looks like a list, since two of its parts occur in other texts too."""
    parts = [{tag.strip(" []{}'\"") for tag in re.split("[,;|]", category(t))} for t in texts]
    uses = Counter(tag for tags in parts for tag in tags)
    found = (t for t, tags in zip(texts, parts, strict=True) if sum(uses[p] > 1 for p in tags) > 1)
    return next(found, None)


def are_surely_lists(texts: Sequence[str]) -> bool:
    """Whether these distinct texts are lists in brackets, and more than classes in brackets."""
    if not all(_IN_BRACKETS.fullmatch(text) for text in texts):
        return False
    lists = [_items(text, ",") for text in texts]
    lengths = {*map(len, lists)}
    is_quoted = all(re.match(r"\s*\[\s*['\"]", text) for text in texts)
    items = {*chain(*lists)}
    is_no_class = is_quoted or _are_marks(items) or _are_measurements(items)
    return len(lengths) > 1 or (lengths != {1} and is_no_class)


def may_be_names(texts: Sequence[str]) -> bool:
    """Whether the texts have parts as `Paris, Texas` does: always as many, in few combinations."""
    separator = _separator(texts)
    lists = [_items(text, separator) for text in texts]
    is_even = len({*map(len, lists)}) == 1 and not _are_marks(chain(*lists))
    return is_even and len(lists) <= len({tag for tags in lists for tag in tags})


def from_texts(name: str, texts: Sequence[str], empty: int, places: pa.Array, where: str) -> Label:
    """Reads the rows that hold the distinct `texts` at these `places`. Null is a gap.

    The `empty` places after those of the texts stand for a row without tags.
    """
    separator = _separator(texts)
    items = [_items(text, separator) for text in texts] + [[]] * empty
    lists = pa.array(items, pa.list_(pa.string()))
    return from_lists(name, lists.take(places), where)._replace(separator=separator)


def from_lists(name: str, lists: pa.ListArray, where: str) -> Label:
    """A tag is named by its commonest spelling. Lists such as `[0, 1, 0]` mark tags by place."""
    is_known, items = lists.is_valid().to_numpy(zero_copy_only=False), lists.flatten()
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    counts = {each["values"]: each["counts"] for each in pc.value_counts(items).to_pylist()}
    spellings = sorted((t for t in counts if t and t.strip()), key=lambda t: (counts[t], t))
    usual = {category(text): text.strip() for text in spellings}
    are_vectors = len({*lengths[is_known]}) == 1 and lengths.max() > 1
    digits = 1 if are_vectors and _are_measurements(usual) else 3  # a tag may be a version, as 3.11
    for key in (key for key in usual if re.fullmatch(rf"-?\d*\.\d{{{digits},}}", key)):
        raise ValueError(
            f"{where} holds lists of numbers such as {excerpt(usual[key])}, which are no tags. "
            "Give each number a column of its own, and name each in a --label"
        )
    are_marks = are_vectors and _are_marks(usual)
    names = [*map(str, range(lengths.max()))] if are_marks else sorted(usual.values())
    if not 0 < len(names) <= MOST_TAGS:
        raise ValueError(f"{where} has {len(names):,} tags, and may have from 1 to {MOST_TAGS:,}")
    number_of = _MARKS if are_marks else {category(text): n for n, text in enumerate(names)}
    numbers = np.array([*(number_of.get(category(text), NO_LABEL) for text in spellings), NO_LABEL])
    places = pc.index_in(items, pa.array(spellings, pa.string())).fill_null(len(spellings))
    tags, rows = numbers[places.to_numpy()], np.repeat(np.arange(len(lists)), lengths)
    values = np.zeros((len(lists), len(names)), np.int8)
    values[~is_known] = NO_LABEL
    if are_marks:
        values[is_known] = tags.reshape(-1, len(names))
    else:
        values[rows[tags >= 0], tags[tags >= 0]] = 1
    return Label(name, "tags", values, names)


def _separator(texts: Sequence[str]) -> str:
    plain = [text for text in texts if not _IN_BRACKETS.fullmatch(text)]
    found = (mark for mark in _SEPARATORS if any(mark in text for text in plain))
    return next(found, " ") if plain else JSON_LIST


def _items(text: str, separator: str) -> list[str]:
    if not (match := _IN_BRACKETS.fullmatch(text)):
        return [tag.strip() for tag in text.split(separator) if tag.strip()]
    inside = match[match.lastindex] if match.lastindex else ""
    with suppress(ValueError, RecursionError):
        items = json.loads(f"[{inside}]", parse_int=str, parse_float=str)
        return ["" if item is None else str(item) for item in items]
    if re.fullmatch(r"([\d\s.]|True|False|nan)+", inside):  # NumPy writes no commas
        return inside.split()
    return [
        re.sub(r"\\(['\"\\])", r"\1", "".join(parts)).strip() for parts in _ITEM.findall(inside)
    ]


def _are_measurements(items: Collection[str]) -> bool:
    """Whether these distinct items are many numbers, some with a fraction."""
    has_fraction = any("." in category(item) for item in items)
    return len(items) > _MANY and has_fraction and all(map(is_number, items))


def _are_marks(items: Iterable[str]) -> bool:
    """Whether these only say yes and no, and perhaps that some answers are missing."""
    return {*map(category, items)} - MISSING - {""} in ({"0", "1"}, {"false", "true"})
