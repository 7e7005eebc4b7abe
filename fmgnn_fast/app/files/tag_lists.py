"""A column whose cells are lists of tags: as Parquet's lists, in brackets, or with a separator."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.app.files.label import JSON_LIST, MOST_TAGS, Label
from fmgnn_fast.app.files.names import NO_LABEL, category, excerpt

# As JSON, Python, NumPy, Postgres and R write a list.
_IN_BRACKETS = re.compile(r"(?s)\s*(?:\[(.*)\]|\{(.*)\}|c?\((.*)\)|set\(\)|character\(0\))\s*")
_ITEM = re.compile(
    r"""(?:np\.\w+\()?(?:"((?:\\.|[^"])*)"|'((?:\\.|[^'])*)')\)?|([^\s,;|][^,;|]*)"""
)
_SEPARATORS = ";|,"  # a comma may be part of a tag, so it counts only where the others are absent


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
    return len(lengths) > 1 or (lengths != {1} and (is_quoted or _are_marks(lists)))


def may_be_names(texts: Sequence[str]) -> bool:
    """Whether the texts have parts as `Paris, Texas` does: always as many, in few combinations."""
    separator = _separator(texts)
    lists = [_items(text, separator) for text in texts]
    is_even = len({*map(len, lists)}) == 1 and not _are_marks(lists)
    return is_even and len(lists) <= len({tag for tags in lists for tag in tags})


def from_texts(name: str, texts: Sequence[str], places: pa.Array, where: str) -> Label:
    """Reads the rows that hold the distinct `texts` at these `places`. Null is a gap."""
    separator = _separator(texts)
    lists = pa.array([_items(text, separator) for text in texts], pa.list_(pa.string()))
    return from_lists(name, lists.take(places), where)._replace(separator=separator)


def from_lists(name: str, lists: pa.ListArray, where: str) -> Label:
    """A tag is named by its commonest spelling. Lists such as `[0, 1, 0]` mark tags by place."""
    is_known, items = lists.is_valid().to_numpy(zero_copy_only=False), lists.flatten()
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    counts = {each["values"]: each["counts"] for each in pc.value_counts(items).to_pylist()}
    spellings = sorted((t for t in counts if t and t.strip()), key=lambda t: (counts[t], t))
    usual = {category(text): text.strip() for text in spellings}
    if fractions := [text for key, text in usual.items() if re.fullmatch(r"-?\d*\.\d{3,}", key)]:
        raise ValueError(
            f"{where} holds lists of numbers such as {excerpt(fractions[0])}, which are no tags. "
            "Give each number a column of its own, and name each in a --label"
        )
    are_marks = {*usual} == {"0", "1"} and len({*lengths[is_known]}) == 1 and lengths.max() > 1
    names = [*map(str, range(lengths.max()))] if are_marks else sorted(usual.values())
    if not 0 < len(names) <= MOST_TAGS:
        raise ValueError(f"{where} has {len(names):,} tags, and may have from 1 to {MOST_TAGS:,}")
    number_of = {key: number for number, key in enumerate(sorted(usual, key=usual.__getitem__))}
    numbers = np.array([*(number_of[category(text)] for text in spellings), NO_LABEL])
    places = pc.index_in(items, pa.array(spellings, pa.string())).fill_null(len(spellings))
    tags, rows = numbers[places.to_numpy()], np.repeat(np.arange(len(lists)), lengths)
    values = np.zeros((len(lists), len(names)), np.int8)
    values[~is_known] = NO_LABEL
    if are_marks:
        values[is_known] = tags.reshape(-1, len(names))
    else:
        values[rows[tags >= 0], tags[tags >= 0]] = 1
    return Label(name, "tags", values, names)


def as_cells(has_tag: np.ndarray, names: Sequence[str], separator: str | None) -> pa.Array:
    """Writes `has_tag [n, T]` as a file had its tags or, with no separator, as Arrow's lists."""
    if separator == JSON_LIST:
        names = [json.dumps(name, ensure_ascii=False) for name in names]
    offsets = np.append(0, has_tag.sum(1).cumsum())
    lists = pa.ListArray.from_arrays(offsets, pa.array(names).take(has_tag.nonzero()[1]))
    if separator == JSON_LIST:
        return pc.binary_join_element_wise("[", pc.binary_join(lists, ", "), "]", "")
    return lists if separator is None else pc.binary_join(lists, separator)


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
        return [str(item) for item in items if item is not None]
    if re.fullmatch(r"[\d\s.]+", inside):  # NumPy writes no commas
        return inside.split()
    return [
        re.sub(r"\\(['\"\\])", r"\1", "".join(parts)).strip() for parts in _ITEM.findall(inside)
    ]


def _are_marks(lists: Sequence[Sequence[str]]) -> bool:
    return {category(tag) for tags in lists for tag in tags} == {"0", "1"}
