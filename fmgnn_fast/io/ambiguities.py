"""Ids and labels that are readable, but may not be what their author meant."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmgnn_fast.io.headers import END_NAMES
from fmgnn_fast.io.tables import Table, is_number, is_parquet, log
from fmgnn_fast.io.text_file import COMMENT

# SQL for a text as it looks: 2.0 and 1e+05 as whole numbers, and without outer or no-break
# spaces, loose accents, or the apostrophe that keeps a spreadsheet from running it.
_IS_FLOAT = r"regexp_matches({0}, '^-?\d+(\.0+|(\.\d+)?[eE]\+\d+)$')"
LOOKS = f"""CASE WHEN {_IS_FLOAT} THEN coalesce(try_cast({{0}}::DOUBLE AS BIGINT)::TEXT, {{0}})
    ELSE nfc_normalize(trim(replace({{0}}, chr(160), ' '), ' ''')) END"""
_MANY = 20
MISSING = {"na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n", "?", "-"}


def check_ids(
    edges: Table,
    ids: pa.LargeStringArray,
    listed: int,
    ends: np.ndarray,
    nodes: Path | None,
    users: int,
) -> None:
    """The first `listed` ids come from the table of nodes, and the others from the edges."""
    looks = LOOKS.format("id")
    query = f"""
        SELECT min(id), max(id), max(place) >= {listed} AND bool_or({_IS_FLOAT.format("id")})
        FROM nodes WHERE {looks} IN (SELECT {looks} FROM nodes WHERE id != {looks})
        GROUP BY {looks}, place < {users} HAVING count(*) > 1 ORDER BY 3 DESC, 1 LIMIT 1"""
    for one, other, is_one_number in edges.fetch(query):
        if is_one_number:
            raise ValueError(
                f"the ids {one!r} and {other!r}, of which {edges.path} has one or both, are the "
                "same number. Write it in one way or, for two nodes, list both in --nodes"
            )
        log.warning(f"Warning: the ids {one!a} and {other!a} look alike, and are two nodes")

    def matching(pattern: str) -> np.ndarray:
        return np.flatnonzero(pc.match_substring_regex(ids, pattern, ignore_case=True))

    names = [name for name in (*edges.names[:20], *sum(END_NAMES, ())) if name.isidentifier()]
    if len(named := matching(f"^({'|'.join(names)})$")) > 1 and named[0] >= listed:
        is_source, is_target = np.isin(ends, named)
        if is_source.any() and (is_source == is_target).all() and edges.dialect.header is not False:
            raise ValueError(
                f"{edges.path} has a second header, {', '.join(ids.take(named).to_pylist())}, "
                "unlike its first. Give joined files the same columns, and delete that row"
            )
    # Nothing but the edges vouches for these ids, and a footer or a missing value is one too.
    own = ids[listed:]
    for side in own[:users], own[users:]:
        texts = side.filter(pc.invert(pc.match_substring_regex(side, r"^-?\d[-+\d.eE]*$")))
        if 2 * len(texts) < len(side):
            warn_of_some(texts, f"in {edges.path} that are no numbers, unlike most")
    in_brackets = own.filter(pc.match_substring_regex(own, r"^[\[({]"))
    warn_of_some(in_brackets, f"in {edges.path} that begin with a bracket, as a list does")
    # `#3,4` may be an edge that was commented out, unless the id `#3` is met elsewhere too.
    if edges.dialect.comments is None and len(marked := matching("^[#%]")):
        is_source, is_target = (np.isin(marked, side) for side in ends)
        is_met_twice = is_target | (is_source & (marked < listed))
        for node in marked[~is_met_twice | np.isin(marked, matching(COMMENT))]:
            if not is_parquet(path := nodes if nodes and node < listed else edges.path):
                raise ValueError(
                    f"in {path}, a row that begins with {ids[node].as_py()!r} could be a comment "
                    "or data: pass --comments or --no-comments"
                )


def warn_of_two_sides(edges: Path, header: Sequence[str], ends: np.ndarray) -> None:
    names = " ".join(header).casefold()
    is_split = ends.shape[1] >= _MANY and not np.isin(ends[1], ends[0], kind="table").any()
    if is_split or ("user" in names and "item" in names):
        log.warning(
            f"Warning: {edges} seems to link two kinds of node, such as users and items. If so, "
            "pass --bipartite, or a user's new links may be other users"
        )


def warn_of_labels(labels: list[str], count: int) -> None:
    """`count` nodes have one of these labels."""
    are_classes = f"each is treated as a class of its own, which makes {len(labels):,} classes"
    if _look_continuous(labels, count):
        log.warning(
            f"Warning: the labels look like a continuous number, but {are_classes}. To predict a "
            "range, group them into a few bins first"
        )
    elif example := _with_several_tags(labels):
        log.warning(
            f"Warning: labels such as {example!r} look like several tags, but {are_classes}"
        )
    seen: dict[str, str] = {}
    for label in (label for label in labels if label.strip().casefold() in MISSING):
        log.warning(f"Warning: the label {label!r} is a class. For no label, leave the cell empty")
    for label in labels:
        looks = unicodedata.normalize("NFKC", label).casefold().removesuffix(".0").strip(" .")
        if (first := seen.setdefault(looks, label)) != label:
            log.warning(
                f"Warning: the labels {first!a} and {label!a} look alike, and are two classes"
            )
            return


def _look_continuous(labels: list[str], count: int) -> bool:
    """Several fractions; or many whole numbers that are rare, and do not count from 0 or 1."""
    numbers = [label.strip() for label in labels if is_number(label)]
    if 2 * len(numbers) <= len(labels):
        return False
    if not all(re.fullmatch(r"-?\d+([.,]0+)?", number) for number in numbers):
        return len(numbers) > _MANY / 4
    is_counting = {*numbers} <= {*map(str, range(len(numbers) + 1))} and count >= 5 * len(numbers)
    return len(numbers) > max(_MANY, count**0.5) and not is_counting


def _with_several_tags(labels: list[str]) -> str | None:
    """A label with parts, of which two or more also occur in other labels."""
    parts = [{tag.strip(" []{}'\"") for tag in re.split("[,;|]", label)} for label in labels]
    counts = Counter(tag for tags in parts for tag in tags)
    shared = (sum(counts[tag] > 1 for tag in tags) for tags in parts)
    return next((label for label, n in zip(labels, shared, strict=True) if n > 1), None)


def warn_of_some(ids: pa.Array, where: str) -> None:
    if len(ids):
        log.warning(f"Warning: ids {where}: {len(ids):,}, such as {ids[-1].as_py()!r}")
